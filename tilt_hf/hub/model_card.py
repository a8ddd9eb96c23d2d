"""A run's model card, rendered from its results. Those hold no path, so neither does the card."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from tilt_hf.hub.markdown import CITATIONS, document, escape, fenced, table
from tilt_hf.hub.related import Results, comparisons
from tilt_hf.hub.usage import usage
from tilt_hf.settings.common import ENCODERS
from tilt_hf.settings.transferring import CONTROLS
from tilt_hf.storage.files import value_digest

CARD = "README.md"
_SIGNATURE = "\n<!-- Rendered by tilt_hf: {} -->\n"

# By objective or task: the Hub's name for it, and its headline metrics.
_KINDS = {
    "clm": ("text-generation", ["validation_loss"]),
    "mlm": ("fill-mask", ["validation_loss"]),
    "bilm": ("feature-extraction", ["validation_loss"]),
    "classify": ("text-classification", ["validation_accuracy", "test_accuracy"]),
    "lm": ("text-generation", ["validation_perplexity", "test_perplexity"]),
    "parse": ("token-classification", ["validation_las", "test_uas", "test_las"]),
    "probe": ("feature-extraction", ["validation_accuracy", "test_accuracy"]),
}


def render_model_card(results: Results, name: str = ".", nearby: Sequence[Results] = ()) -> str:
    """`name` is what `from_pretrained` will be given. `nearby` are transfers that may compare."""
    body = document(
        f"# {escape(_title(results))}",
        _summary(results),
        "## Use",
        fenced(usage(_kind(results), name), "python"),
        None if results["kind"] == "transfer" else _transfer_hint(results, name),
        "## Scores",
        table(["metric", "value"], _flattened(results["metrics"], deep=False)),
        "![Test accuracy at each offset](probe.png)" if _kind(results) == "probe" else None,
        *_comparisons(results, list(nearby)),
        "## Training",
        *_training(results),
        "## Reproduce",
        _commands(results),
        "## Limits",
        "\n".join(f"- {limit}" for limit in _limits(results)),
        "## References",
        CITATIONS,
    )
    text = ModelCard(f"---\n{_metadata(results, name).to_yaml()}\n---\n\n{body}").content
    return text + _SIGNATURE.format(value_digest(text)[:16])


def is_edited(card: str) -> bool:
    """Whether a person has changed the card since it was rendered."""
    text = card.rpartition(_SIGNATURE.partition("{}")[0])[0]
    return card != text + _SIGNATURE.format(value_digest(text)[:16])


def renamed(card: str, name: str) -> str:
    """A run folder's card, with its snippets pointing at `name` instead of at that folder."""
    return card.replace("\nname = '.'\n", f"\nname = {name!r}\n").replace(
        " --model . ", f" --model {name} "
    )


def _kind(results: Results) -> str:
    return results["settings"]["objective" if results["kind"] == "pretrain" else "task"]


def _data_name(results: Results) -> str:
    return results["source" if results["kind"] == "pretrain" else "data"]["name"]


def _metadata(results: Results, name: str) -> ModelCardData:
    task, headline = _KINDS[_kind(results)]
    scores = [
        EvalResult(
            task_type=task,
            dataset_type=re.sub(
                r"[^\w.-]+", "-", _data_name(results).replace("./", "local-"), flags=re.A
            ),
            dataset_name=_data_name(results),
            dataset_split=metric.partition("_")[0],
            metric_type=metric.partition("_")[2],
            metric_value=results["metrics"][metric],
        )
        for metric in headline
    ]
    return ModelCardData(
        model_name=_title(results) if name == "." else name.rpartition("/")[2],
        library_name="transformers",
        pipeline_tag=task if _kind(results) in ("clm", "mlm", "lm", "classify") else None,
        tags=["tilt_hf", "custom_code", results["body"]["encoder"]],
        eval_results=scores,
    )


def _title(results: Results) -> str:
    kind = results["body"]["encoder"]
    body = {"transformer": "Transformer", "lstm": "LSTM", "tilt_elmo": "ELMo"}.get(kind, kind)
    if results["kind"] == "pretrain":
        return f"{body} pretrained on {_data_name(results)}"
    if control := results["settings"]["control"]:
        return f"{body} on {_data_name(results)}: the control {control}"
    origin = (
        _data_name(results["pretraining"]) if results["pretraining"] else results["model"]["name"]
    )
    return f"{body} transferred from {origin} to {_data_name(results)}"


def _summary(results: Results) -> str:
    body, settings = results["body"], results["settings"]
    direction = "bidirectional" if body["bidirectional"] else "causal"
    shape = "A {} encoder of {num_hidden_layers} layers and width {hidden_size}".format(
        direction, **body
    )
    if results["kind"] == "pretrain":
        return (
            f"{shape}, made with tilt_hf. It is meant to be transferred: freeze its body, train "
            "new embeddings on a target, and see what the source has taught it."
        )
    if settings["control"]:
        held = f"As a control, its body has {CONTROLS[settings['control']]}"
    else:
        held = f"Its pretrained body was {'frozen' if settings['freeze_encoder'] else 'tuned too'}"
    parts = f" These parts of it trained: {escape(', '.join(settings['trainable']))}."
    return (
        f"{shape} under a new head, trained with tilt_hf for the task {settings['task']}. "
        f"{held}.{parts if settings['trainable'] else ''}"
    )


def _transfer_hint(results: Results, name: str) -> str:
    task = "parse" if results["body"]["bidirectional"] else "lm"
    is_ours = results["architecture"] is None
    target = ["--task", task] if is_ours else ["--task", "classify", "--data", "palindrome"]
    command = [
        "tilt-hf",
        "transfer",
        "--model",
        name,
        *target,
        "--output_dir",
        "transferred",
    ]
    return f"To transfer it:\n\n{fenced(shlex.join(command), 'sh')}"


def _comparisons(results: Results, nearby: list[Results]) -> list[str]:
    blocks, groups = [], comparisons(results, nearby)
    for lead, *others in groups:
        metrics = _KINDS[_kind(lead)][1]
        rows = [
            [
                (run["settings"]["control"] or "pretrained") + " (this model)" * (run is results),
                run["settings"]["seed"],
                *(run["metrics"][metric] for metric in metrics),
            ]
            for run in (lead, *others)
        ]
        blocks.append(f"### Arms on {escape(_data_name(lead))} ({_kind(lead)})")
        blocks.append(table(["arm", "seed", *(name.replace("_", " ") for name in metrics)], rows))
        present = {run["settings"]["control"] for run in (lead, *others)}
        if absent := [control for control in CONTROLS if control not in present]:
            blocks.append(f"Controls not found with this run: {', '.join(absent)}.")
    return (
        blocks if groups else ["No transfer of this encoder, and so no control, was found with it."]
    )


def _flattened(values: dict[str, Any], *, deep: bool = True) -> list[tuple[str, Any]]:
    rows = []
    for name, value in values.items():
        if isinstance(value, dict):
            rows += [(f"{name}: {key}", inner) for key, inner in _flattened(value) if deep]
        elif value not in (None, []):
            rows.append((name, ", ".join(map(str, value)) if isinstance(value, list) else value))
    return rows


def _training(results: Results) -> list[str]:
    pretraining = results if results["kind"] == "pretrain" else results["pretraining"]
    sections = {}
    if pretraining:
        sections["Source"] = pretraining["source"] | pretraining["corpus"]
    if results["kind"] == "transfer":
        sections["Target"] = results["data"]
    sections["Settings"] = results["body"] | results["settings"]
    if results["kind"] == "transfer":
        sections["Settings"] |= {"learning_rate": results["learning_rate"]}
    sections["Compute"] = results["compute"] | results["environment"]
    if pretraining and pretraining is not results:
        sections["Compute"] |= {"pretraining": pretraining["compute"]}
    return [
        f"### {title}\n\n{table(['name', 'value'], _flattened(values))}"
        for title, values in sections.items()
    ]


def _commands(results: Results) -> str:
    commands = [[*results["command"], "--output_dir", "reproduced"]]
    if results.get("pretraining") and results["model"]["name"].startswith("./"):
        commands.insert(
            0, [*results["pretraining"]["command"], "--output_dir", results["model"]["name"]]
        )
    local = any(
        _data_name(run).startswith("./") for run in (results, results.get("pretraining")) if run
    )
    return document(
        fenced("\n".join(map(shlex.join, commands)), "sh"),
        "A name that starts with `./` was the author's own data, which is not published here. Its "
        "digests are above."
        if local
        else None,
        "The weights come out bit for bit only on the same hardware, threads and library versions.",
    ).rstrip()


def _limits(results: Results) -> list[str]:
    limits = ["This is one run of a small research model. Another seed gives other scores."]
    if results["kind"] == "pretrain" and results["source"]["kind"] == "language":
        limits.append("It has seen no natural language, and its words mean nothing.")
    elif _kind(results) != "probe":
        if results["body"]["encoder"] in ENCODERS:
            limits.append("It reads words with spaces between them. Any that it lacks is unknown.")
        limits.append("It carries the biases of its training text, whose licence may bind it too.")
    if _kind(results) == "lm":
        limits.append("A perplexity compares only with others at the same vocabulary size.")
    if results["kind"] == "transfer":
        limits.append(
            "Beating random weights does not show that structure transferred: the controls "
            "shuffled and random_norm often do so too."
        )
    return limits + [escape(note) for note in results["notes"]]
