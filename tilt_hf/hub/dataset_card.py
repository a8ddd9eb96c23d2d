"""The card of a published dataset, rendered from one entry for each of its configs."""

from typing import Any

import numpy as np
from huggingface_hub import DatasetCard, DatasetCardData

from tilt_hf.data.configs import LanguageData
from tilt_hf.hub.markdown import CITATIONS, document, escape, fenced, table
from tilt_hf.synthetic.registry import DEFAULT_LANGUAGE

Entry = dict[str, Any]

_FEATURES = [
    {"name": "text", "dtype": "string"},
    {"name": "input_ids", "list": "int32"},
    {"name": "partner", "list": "int32"},
]
_COLUMNS = [
    ("text", "the sentence, with spaces between its tokens"),
    ("input_ids", "its ids, without start and end marks; 0 to 4 are kept for special tokens"),
    ("partner", "the position of each token's other half, counted from 0, or -1"),
]
_SETTINGS = ("vocab_size", "lengths", "zipf_exponent", "open_probability", "seed")


def describe(data: LanguageData, download_size: int) -> Entry:
    """What the card says of one config. Statistics are of its validation split."""
    sentences = data.language.sentences("validation", 0, min(10_000, data.sizes["validation"]))
    arcs = np.abs(sentences.partner - sentences.ids.positions)[sentences.partner >= 0]
    rows = data.language.rows("train", 0, min(50, data.sizes["train"]))
    return {
        "identity": data.identity(),
        "description": data.language.description,
        "download_size": download_size,
        "example": min((row["text"] for row in rows), key=lambda text: abs(len(text) - 50)),
        "statistics": {
            "mean length": float(sentences.ids.lengths.mean()),
            "mean arc": float(arcs.mean()) if len(arcs) else None,
            "adjacent arcs": float((arcs == 1).mean()) if len(arcs) else None,
            "optimal loss": data.language.optimal_loss(sentences),
        },
    }


def render_dataset_card(repo_id: str, entries: dict[str, Entry], old: str | None = None) -> str:
    """`old` is the card that this replaces. Configs in it that are not ours stay listed."""
    entries = dict(sorted(entries.items(), key=lambda item: (item[0] != DEFAULT_LANGUAGE, item[0])))
    first = next(iter(entries))
    usage = f"from datasets import load_dataset\n\ndata = load_dataset({repo_id!r}, {first!r})"
    statistics = list(entries[first]["statistics"])
    body = document(
        "# Artificial languages",
        "The languages of Ri & Tsuruoka (2022), for pretraining an encoder and measuring what "
        "transfers. tilt_hf generated them, and gives the same rows for the same settings. The "
        "`wikipedia` lengths are the histogram that the paper's authors measured.",
        fenced(usage + '\nprint(data["train"][0])', "python"),
        "## Features",
        table(["column", "meaning"], _COLUMNS),
        "## Configs",
        table(
            ["config", "what it is", "train", "validation", "test", "MB", *_SETTINGS],
            (
                [
                    name,
                    entry["description"],
                    *entry["identity"]["sizes"].values(),
                    entry["download_size"] / 1e6,
                    *(entry["identity"][key] for key in _SETTINGS),
                ]
                for name, entry in entries.items()
            ),
        ),
        "## Statistics",
        "Measured on each validation split. An arc joins the two halves of a pair. The optimal "
        "loss is the generator's own, in nats a token with the end mark counted, where known.",
        table(
            ["config", *statistics],
            (
                [name, *("" if value is None else value for value in entry["statistics"].values())]
                for name, entry in entries.items()
            ),
        ),
        "## Examples",
        *(
            f"{escape(name)}:\n\n{fenced(entry['example'], 'text')}"
            for name, entry in entries.items()
        ),
        "## References",
        CITATIONS,
    )
    return DatasetCard(f"---\n{_metadata(entries, old).to_yaml()}\n---\n\n{body}").content


def _metadata(entries: dict[str, Entry], old: str | None) -> DatasetCardData:
    earlier = DatasetCard(old).data.to_dict() if old else {}

    def others(key: str) -> list[Entry]:
        listed = earlier.get(key) or []
        listed = [listed] if isinstance(listed, dict) else listed
        return [item for item in listed if item.get("config_name") not in entries]

    configs, infos = others("configs"), others("dataset_info")
    has_default = any(c.get("default") or c["config_name"] == "default" for c in configs)
    for index, (name, entry) in enumerate(entries.items()):
        sizes = entry["identity"]["sizes"]
        files = [{"split": split, "path": f"{name}/{split}-*.parquet"} for split in sizes]
        default = {"default": True} if index == 0 and not has_default else {}
        configs.append({"config_name": name, **default, "data_files": files})
        splits = [{"name": split, "num_examples": size} for split, size in sizes.items()]
        infos.append(
            {"config_name": name, "features": [dict(f) for f in _FEATURES], "splits": splits}
        )
    defaults: dict[str, Any] = {
        "license": "mit",
        "pretty_name": "Artificial languages",
        "task_categories": ["text-generation", "fill-mask"],
        "tags": ["tilt_hf", "synthetic"],
    }
    values: dict[str, Any] = defaults | earlier | {"configs": configs, "dataset_info": infos}
    return DatasetCardData(**values)
