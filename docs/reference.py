"""Run `python docs/reference.py` to regenerate the files that list the settings.

It writes docs/settings.md, and tilt_hf/config/keywords.py with the typed keywords of the public
functions. Both follow from the declarations in tilt_hf/config/.
"""

from collections.abc import Iterable
from pathlib import Path

from tilt_hf.config.data_options import DATA_FILES
from tilt_hf.config.fields import FUNCTIONS, Options, setting_rules, value_type
from tilt_hf.config.pretrain import LANGUAGE_SHAPING, CorpusOptions, PretrainConfig
from tilt_hf.config.run import RunConfig
from tilt_hf.config.transfer import (
    AUDIT_SETTINGS,
    LOCATION_SETTINGS,
    SCORE_SETTINGS,
    TransferConfig,
)
from tilt_hf.hub.markdown import table

ROOT = Path(__file__).parents[1]
_PATH = "str | PathLike[str]"
_TYPE_NAMES = {bool: "true or false", int: "integer", float: "number", str: "string"}
# These settings accept more types in Python than their flags do.
_PYTHON_TYPES = {
    "architecture": f"{_PATH} | type | ModelLike",
    "grow_into": f"{_PATH} | ModelLike",
    "encoder": "str | type",
    "encoder_options": "str | Sequence[str] | Mapping[str, object]",
    "lengths_from": _PATH,
    "tokenizer": f"{_PATH} | TokenizerLike",
    "data": f"{_PATH} | type | DatasetLike",
    "compute_metrics": "str | Callable[..., Mapping[str, Any]]",
    "preprocess_logits_for_metrics": "str | Callable[..., Any]",
    "lengths": "str | int | Mapping[int, int]",
}
_HEADER = '''\
"""These classes type the public functions' keywords. `python docs/reference.py` writes them."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

    DatasetLike: TypeAlias = Dataset | IterableDataset | Mapping[str, Dataset | IterableDataset]
    ModelLike: TypeAlias = PreTrainedModel | PreTrainedConfig
    TokenizerLike: TypeAlias = PreTrainedTokenizerBase
else:  # Placeholders let the settings load without importing these libraries.
    DatasetLike, ModelLike, TokenizerLike = (
        type(name, (), {}) for name in ("DatasetLike", "ModelLike", "TokenizerLike")
    )
'''
_INTRODUCTION = """\
# Settings

This page lists every setting of pretraining and transfer. You can give a setting in three ways:

- as a flag, such as `tilt-hf pretrain --max_steps 500`;
- as a keyword of `tilt_hf.pretrain` or `tilt_hf.transfer`, such as `max_steps=500`;
- as a key in a [study file](studies.md), unless the study chooses that setting for each run.

Where the default column is empty and the description gives no default, the setting is off, or
its value comes from the [preset](pretraining.md#presets), the task or the model. The
[glossary](glossary.md) defines terms such as *body*, *source* and *control*.
`python docs/reference.py` generates this page from the code.
"""


def _annotation(config: type[Options], name: str) -> str:
    kind, is_tuple = value_type(config.model_fields[name])
    if name in DATA_FILES:
        return f"{_PATH} | Sequence[{_PATH}]"
    if name.endswith("_column"):
        return "str | int"
    several = f" | Sequence[{kind.__name__}]" if is_tuple else ""
    return _PYTHON_TYPES.get(name, kind.__name__ + several)


def _typed_dict(header: str, config: type[Options], names: Iterable[str]) -> str:
    lines = (f"    {name}: {_annotation(config, name)} | None\n" for name in names)
    return f"\n\nclass {header}, total=False):\n{''.join(lines)}"


def _specific_settings(config: type[Options], *without: str) -> list[str]:
    return [name for name in config.model_fields if name not in (*RunConfig.model_fields, *without)]


def keywords() -> str:
    shared = [name for name in RunConfig.model_fields if name not in ("output_dir", "seed")]
    language = ("seed", "vocab_size", "min_length", "max_length", "encoding", *LANGUAGE_SHAPING)
    language += ("perturb", "window")
    pretraining = _specific_settings(
        PretrainConfig, "source", "tokenizer", *CorpusOptions.model_fields
    )
    transfer = _specific_settings(TransferConfig, "model")
    classes = [
        ("RunKeywords(TypedDict", RunConfig, shared),
        ("CorpusKeywords(TypedDict", CorpusOptions, CorpusOptions.model_fields),
        ("LessonKeywords(RunKeywords, CorpusKeywords", PretrainConfig, pretraining),
        ("PretrainKeywords(LessonKeywords", PretrainConfig, ["seed", "tokenizer"]),
        ("TransferKeywords(RunKeywords", TransferConfig, ["seed", *transfer]),
        (
            "ScoreKeywords(TypedDict",
            TransferConfig,
            (*LOCATION_SETTINGS, *SCORE_SETTINGS, *FUNCTIONS, "include"),
        ),
        ("AuditKeywords(TypedDict", TransferConfig, AUDIT_SETTINGS),
        ("LanguageKeywords(TypedDict", PretrainConfig, language),
        (
            "DescribeKeywords(LanguageKeywords",
            CorpusOptions,
            [n for n in CorpusOptions.model_fields if n not in (*language, "num_sentences")],
        ),
    ]
    return _HEADER + "".join(_typed_dict(*arguments) for arguments in classes)


def _section(config: type[Options], title: str, names: list[str]) -> str:
    rows = []
    for name in names:
        field = config.model_fields[name]
        default = config.defaults()[name]
        kind, is_tuple = value_type(field)
        values = ", ".join(setting_rules(field).choices) or _TYPE_NAMES[kind]
        rows.append(
            [
                name,
                f"one or more {values}s" if is_tuple else values,
                "" if default in (None, ()) else str(default).lower(),
                str(field.description).replace("`", ""),
            ]
        )
    return f"\n### {title}\n\n{table(['setting', 'values', 'default', 'description'], rows)}\n"


def page() -> str:
    parts = {"Both commands": RunConfig, "Pretraining": PretrainConfig, "Transfer": TransferConfig}
    text = _INTRODUCTION
    for heading, config in parts.items():
        text += f"\n## {heading}\n"
        for title, names in config.groups().items():
            if config is RunConfig or title not in RunConfig.groups():
                text += _section(config, title, names)
    return text


def texts() -> dict[Path, str]:
    return {ROOT / "docs/settings.md": page(), ROOT / "tilt_hf/config/keywords.py": keywords()}


if __name__ == "__main__":
    for path, text in texts().items():
        path.write_text(text, "utf-8")
