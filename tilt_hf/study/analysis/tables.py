"""This module lists a study's results and validation curves as pandas data frames."""

import pandas as pd

from tilt_hf.measures import flop_per_token
from tilt_hf.storage import Json
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.folder import RUNS
from tilt_hf.study.roles import original_name

_CURVE_COLUMNS = ["run", "stage", "source", "encoder", "target", "seed", "variant", "is_chosen"]


def results_table(scores: Scores) -> pd.DataFrame:
    """Return a data frame with one row for each transfer or evaluation run in the study."""
    rows = []
    for cell in scores.plan.cells:
        row: Json = cell.arm._asdict() | {
            "target": scores.plan.targets[cell.arm.target].value_of or cell.arm.target,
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
            row |= _pretraining_columns(results["pretraining"]) if results["pretraining"] else {}
            for name, value in results["metrics"].items():
                if scores.plan.split == "test" or not name.startswith("test_"):
                    column = original_name(results, name)
                    row |= (
                        {f"{column}_{k}": v for k, v in value.items()}
                        if isinstance(value, dict)
                        else {column: value}
                    )
        rows.append(row)
    return pd.DataFrame(rows).astype({"size": "Int64", "step": "Int64"})


def _pretraining_columns(pretraining: Json) -> Json:
    source = pretraining["source"]
    compute = pretraining["compute"]
    settings = {name: v for name, v in source.items() if not name.endswith("sha256")}
    settings |= settings.pop("options", {})
    return {f"source_{name}": value for name, value in settings.items()} | {
        "pretraining_steps": compute["steps"],
        "pretraining_tokens": compute["tokens"],
        "pretraining_flop": compute["tokens"] * flop_per_token(compute),
    }


def curves_table(scores: Scores) -> pd.DataFrame:
    """Return the study's validation curves, with one row for each run, step and metric."""
    runs: dict[str, Json] = {}
    for cell in scores.plan.cells:
        arm = cell.arm
        model_run = scores.plan.needs[cell.run]
        names = {"source": arm.source, "encoder": arm.encoder, "seed": cell.seed}
        names |= {"variant": cell.variant, "is_chosen": cell.variant == scores.choice(arm).variant}
        if (
            model_run
            and not scores.plan.needs[model_run]
            and not scores.plan.targets[arm.target].of
        ):
            runs.setdefault(model_run, names | {"stage": "pretrain", "source": arm.origin})
        runs.setdefault(cell.run, names | {"stage": "transfer", "target": arm.target})
    rows = []
    for run, names in runs.items():
        record = scores.records.get(run, {})
        by_tokens = [{"tokens": n, "validation_loss": loss} for n, loss in record.get("curve", ())]
        for entry in record.get("validations", by_tokens):
            position = {
                "run": f"{RUNS}/{run}",
                "step": entry.get("step"),
                "tokens": entry.get("tokens"),
            }
            metrics = (name for name in entry if name not in position)
            rows += [
                names
                | position
                | {"metric": original_name(record["results"], name), "value": entry[name]}
                for name in metrics
            ]
    table = pd.DataFrame(rows, columns=[*_CURVE_COLUMNS, "step", "tokens", "metric", "value"])
    return table.astype({"step": "Int64", "tokens": "Int64"})
