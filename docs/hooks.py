"""MkDocs' hook. The site has the repository's layout, so each link works in both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import tilt_hf

ROOT = Path(__file__).parents[1]
_PUBLISHED = (
    *("README.md", "CHANGELOG.md", "CITATION.cff", "docs/*.md", "docs/figures/*", "examples/*.*"),
    *("model_cards/*.md", "results/*/README.md", "results/*/*.yaml", "results/checks/*/*.json"),
    "results/warm_start/search/*.py",
)
_SECTIONS = {
    "Training and scoring": ("pretrain", "transfer", "evaluate_run", "RunResult", "parse_args"),
    "Configs": ("PretrainConfig", "TransferConfig"),
    "Studies": ("Study",),
    "In your own loop": (
        *("warm_start", "muon_optimizer", "CopyGainCallback", "TiedEmbeddingsCallback"),
        *("TransferTrainer", "transplant", "FrozenEncoderCallback"),
        *("language_tokenizer", "read_conllu", "parser_vocabulary"),
    ),
    "Data": ("load_artlang", "load_nilm", "describe", "audit", "corpus_lengths"),
    "Your own language or task": ("Language", "NilmTask", "Curriculum", "Stage", "check_contract"),
    "Your own layer": ("register_layer", "save_user_code"),
    "Your own target or control": ("register_task", "CustomTask", "Metric", "register_control"),
    "Collators and metrics": (
        *(name for name in tilt_hf.__all__ if name.startswith("DataCollator")),
        *("Perplexity", "Accuracy", "ClassificationScores", "RegressionScores", "AttachmentScores"),
    ),
    "Models": tuple(name for name in tilt_hf.__all__ if name.startswith(("Tilt", "Elmo"))),
}
# Of the classes whose other members are for the package's own use.
_MEMBERS: dict[str, list[str]] = {
    "CustomTask": ["encode", "metrics", "build_tokenizer", "head_config", "predict"],
    "TransferTrainer": [],
    "Language": ["sentence", "tree", "length"],
    "NilmTask": ["solve", "make", "until"],
    "Curriculum": [],
    "PretrainConfig": [],
    "TransferConfig": [],
}


def _entry(name: str) -> str:
    members = f"\n    options: {{members: {_MEMBERS[name]}}}" if name in _MEMBERS else ""
    return f"::: tilt_hf.{name}{members}"


def api_page() -> str:
    sections = {title: [n for n in names if n != "TiltError"] for title, names in _SECTIONS.items()}
    placed = {name for names in sections.values() for name in names}
    sections["The rest"] = [name for name in tilt_hf.__all__ if name not in placed]
    parts = [
        "# Python",
        "Import these from `tilt_hf`. [Settings](docs/settings.md) lists the configs' fields, "
        "which are also what `**settings` takes.",
    ]
    for title, names in sections.items():
        parts += [f"## {title}", *map(_entry, names)]
    return "\n\n".join(parts)


def examples_page() -> str:
    """Its index, and then each example whole."""
    parts = [(ROOT / "examples/README.md").read_text("utf-8")]
    for path in sorted(ROOT.glob("examples/*.py")):
        parts += [f"## {path.name}", f"```python\n{path.read_text('utf-8')}```"]
    return "\n\n".join(parts)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    made = {"api.md": api_page(), "examples/README.md": examples_page()}
    paths = (p.relative_to(ROOT).as_posix() for pattern in _PUBLISHED for p in ROOT.glob(pattern))
    return Files(
        [
            *(file for file in files if file.src_dir != config.docs_dir),  # the theme's
            *(File.generated(config, name, content=text) for name, text in made.items()),
            *(File(p, str(ROOT), config.site_dir, False) for p in paths if p not in made),
        ]
    )
