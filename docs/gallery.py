"""Generates docs/gallery.md from the built-in languages. Run it as `python docs/gallery.py`."""

from pathlib import Path

from tilt_hf import describe
from tilt_hf.hub.markdown import document, table
from tilt_hf.synthetic.registry import PUBLISHED_NAMES, SEQUENCE_TASKS, get_language

HERE = Path(__file__).parent
COLUMNS = ("mean depth", "mean arc length", "crossed arcs (%)")
SHOWN = {"vocab_size": 20, "lengths": "10"}
SMALL_TASKS: dict[str, dict[str, object]] = {
    "mqar": {"vocab_size": 20, "lengths": 16, "num_kv_pairs": 3},
    "noisy_recall": {"vocab_size": 12, "lengths": 16, "noise_vocab_size": 4},
    "selective_copying": {"lengths": 16, "num_tokens_to_copy": 3},
}


def row(name: str, source: str, shown: dict[str, object]) -> list[str]:
    language = get_language(source, **shown)
    summary = describe(source, num_sentences=2000, vocab_size=100).summary()
    figures = ("" if summary[column] is None else f"{summary[column]:.1f}" for column in COLUMNS)
    return [name, language.description, language.rows("train", 1, 2)[0]["text"], *figures]


def task_row(name: str) -> list[str]:
    task = get_language(name, **SMALL_TASKS.get(name, {"lengths": 9}))
    text, answers = task.as_line(task.rows("train", 1, 2)[0]).split("\t")
    return [name, task.description, text, answers]


def page() -> str:
    rows = [row(name, name, SHOWN) for name in (*PUBLISHED_NAMES, "3*dyck+copy")]
    rows.append(row("phrases.pcfg", str(HERE.parent / "examples/phrases.pcfg"), {}))
    return document(
        "# Gallery",
        "This page shows one sentence of each built-in artificial language, of a mixture of two "
        "languages and of a grammar file. [Artificial languages](languages.md) explains their "
        "rules, and `python docs/gallery.py` generates this page.",
        "Each example has a vocabulary of 20 words and a length of about 10, except for the "
        "grammar's. The last three columns come from `tilt-hf describe`, on 2,000 sentences of "
        "the default lengths. An *arc* joins the two tokens of a pair, such as `<7` and `7>`, and "
        "its length is the distance between them. An arc is *crossed* if another arc has exactly "
        "one end inside it. The *depth* of a sentence is the largest number of arcs that are open "
        "at once. These columns are empty for a language without pairs.",
        table(["language", "what it is", "a sentence", *COLUMNS], rows),
        "[Lessons and curricula](curricula.md) describes the other built-in languages, which "
        "teach a model to copy from its context, or come from papers later than Ri & Tsuruoka "
        "(2022).",
        "## Tasks for comparing architectures",
        "In these tasks each row is one problem, and a model is scored only on its answers. The "
        "examples here are much shorter than the defaults, which are listed in [Artificial "
        "languages](languages.md#tasks-for-comparing-architectures).",
        table(["task", "what it is", "a row", "its answers"], list(map(task_row, SEQUENCE_TASKS))),
    )


if __name__ == "__main__":
    (HERE / "gallery.md").write_text(page(), "utf-8")
