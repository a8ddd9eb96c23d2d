"""A study's transfers as one tidy table."""

from typing import Any

import pandas as pd

from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.folder import RUNS


def results_table(scores: Scores) -> pd.DataFrame:
    rows = []
    for cell in scores.plan.cells:
        row: dict[str, Any] = cell.arm._asdict() | {
            "is_control": cell.arm.is_control,
            "seed": cell.seed,
            "transfer": cell.repeat,
            "variant": cell.variant,
            "is_chosen": cell.variant == scores.choice(cell.arm).variant,
            "state": scores.states[cell.run],
            "run": f"{RUNS}/{cell.run}",
        }
        if results := scores.records.get(cell.run, {}).get("results"):
            row |= {
                "data": results["data"]["name"],
                "learning_rate": results["learning_rate"]["chosen"],
            }
            for name, value in results["metrics"].items():
                if scores.plan.split == "test" or not name.startswith("test_"):
                    row |= (
                        {f"{name}_{k}": v for k, v in value.items()}
                        if isinstance(value, dict)
                        else {name: value}
                    )
        rows.append(row)
    return pd.DataFrame(rows).astype({"size": "Int64", "step": "Int64"})
