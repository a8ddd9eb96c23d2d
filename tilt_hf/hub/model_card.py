"""This module renders a run's model card from its results.

The results contain no local paths, so the card contains none either.
"""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from tilt_hf.config.controls import CONTROLS
from tilt_hf.config.identity import with_defaults
from tilt_hf.config.tasks import CLASSIFY, LM, PARSE, CardText
from tilt_hf.config.transfer import task_for_settings
from tilt_hf.errors import TiltError, require
from tilt_hf.hub.card_metadata import known_metadata
from tilt_hf.hub.markdown import CITATIONS, document, escape, fenced, table
from tilt_hf.measures import describe_measure, measure_differences, scalar_metrics
from tilt_hf.models.encoders import ENCODERS
from tilt_hf.runs import RESULTS, Results, RunFolder
from tilt_hf.storage import Json, value_digest

CARD = "README.md"
_SIGNATURE = "\n<!-- Rendered by tilt_hf: {} -->\n"

_LOAD = """\
from transformers import {auto}, AutoTokenizer

# The model's code is stored with it. If you import tilt_hf first, trust_remote_code is not needed.
name = {name!r}
tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=True)
model = {auto}.from_pretrained(name, trust_remote_code=True)

"""
_LOAD_ADAPTER = """\
import json
from peft import AutoPeftModelForSequenceClassification
from transformers import AutoTokenizer
from transformers.utils import cached_file

name = {name!r}
tokenizer = AutoTokenizer.from_pretrained(name)
head = json.load(open(cached_file(name, "head.json")))
labels = {{int(index): label for index, label in head["id2label"].items()}}
model = AutoPeftModelForSequenceClassification.from_pretrained(
    name, id2label=labels, pad_token_id=head["pad_token_id"]
)
"""
_OBJECTIVES = {
    "clm": replace(LM.card, metrics=("validation_loss",), limits=()),
    "mlm": CardText(
        hub_task="fill-mask",
        has_pipeline=True,
        metrics=("validation_loss",),
        auto_class="AutoModelForMaskedLM",
        usage="""\
logits = model(**tokenizer(tokenizer.mask_token, return_tensors="pt")).logits
print(tokenizer.convert_ids_to_tokens(logits[0, 1].topk(3).indices.tolist()))""",
    ),
    "bilm": CardText(
        hub_task="feature-extraction",
        metrics=("validation_loss",),
        usage="""\
output = model(**tokenizer("The cat sleeps .", return_tensors="pt"))
print(output.last_hidden_state.shape)  # one vector for each word, and for the start and the end""",
    ),
}


def render_model_card(
    results: Results, name: str = ".", nearby: Sequence[Results] = (), metadata: Json | None = None
) -> str:
    """Return the text of a training run's model card.

    `name` is the folder or Hub id that the card's code passes to `from_pretrained`. `nearby` are
    the results of other transfer runs, whose scores the card shows if they are comparable.
    `metadata` overrides fields of the card's YAML header, which otherwise come from `results`.
    """
    card = _card_text(results)
    load = _LOAD_ADAPTER if results["settings"].get("lora") else _LOAD
    body = document(
        f"# {escape(_title(results))}",
        _summary(results),
        "## Use",
        fenced(load.format(auto=card.auto_class, name=name) + card.usage, "python"),
        None if results["kind"] == "transfer" else _transfer_hint(results, name),
        "## Scores",
        *(f"**Warning.** {escape(warning)}" for warning in results.get("warnings", [])),
        table(["metric", "value"], list(scalar_metrics(results["metrics"]).items())),
        describe_measure(results["metrics"], "test")
        or describe_measure(results["metrics"], "validation")
        or None,
        card.figure and "![{}]({})".format(*card.figure),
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
    front_matter = _metadata(results, name, known_metadata(results) | (metadata or {}))
    text = ModelCard(f"---\n{front_matter.to_yaml()}\n---\n\n{body}").content
    return text + _SIGNATURE.format(value_digest(text)[:16])


def is_edited(card: str) -> bool:
    """Return whether someone has edited a model card since tilt_hf generated it.

    A generated card ends with a hash of its own text, which an edit invalidates. So the check also
    works on cards that earlier releases worded differently.
    """
    text = card.rpartition(_SIGNATURE.partition("{}")[0])[0]
    return card != text + _SIGNATURE.format(value_digest(text)[:16])


def renamed(card: str, name: str) -> str:
    """Return a model card whose code examples load the model from `name`, and not from `.`."""
    return card.replace("\nname = '.'\n", f"\nname = {name!r}\n").replace(
        " --model . ", f" --model {name} "
    )


def _card_text(results: Results) -> CardText:
    settings = results["settings"]
    card = (
        task_for_settings(settings).card
        if "task" in settings
        else _OBJECTIVES[settings["objective"]]
    )
    if results.get("columns", {}).get("text_pair_column"):
        return replace(card, usage=card.usage.replace('"a b b a"', '"a b", "b a"'))
    return card


def _data_name(results: Results) -> str:
    return results["source" if results["kind"] == "pretrain" else "data"]["name"]


def _metadata(results: Results, name: str, fields: Json) -> ModelCardData:
    card = _card_text(results)
    custom_metrics = [f"test_{name}" for name in results.get("custom_metrics", ())]
    scores = [
        EvalResult(
            task_type=card.hub_task,
            dataset_type=re.sub(
                r"[^\w.-]+", "-", _data_name(results).replace("./", "local-"), flags=re.A
            ),
            dataset_name=_data_name(results),
            dataset_split=metric.partition("_")[0],
            metric_type=metric.partition("_")[2],
            metric_value=results["metrics"][metric],
        )
        for metric in (*card.metrics, *custom_metrics)
        if metric in results["metrics"]
    ]
    return ModelCardData(
        model_name=_title(results) if name == "." else name.rpartition("/")[2],
        library_name="transformers",
        pipeline_tag=card.hub_task if card.has_pipeline else None,
        tags=["tilt_hf", "custom_code", results["body"]["encoder"].partition("@")[0]],
        eval_results=scores,
        **fields,
    )


def _title(results: Results) -> str:
    kind = results["body"]["encoder"].partition("@")[0]
    body = ENCODERS[kind].title if kind in ENCODERS else kind.replace("tilt_elmo", "ELMo")
    if results["kind"] == "pretrain":
        return f"{body} pretrained on {_data_name(results)}"
    if control := results["settings"]["control"]:
        return f"{body} on {_data_name(results)}: the control {control}"
    origin = (
        _data_name(results["pretraining"]) if results["pretraining"] else results["model"]["name"]
    )
    return f"{body} transferred from {origin} to {_data_name(results)}"


def _summary(results: Results) -> str:
    body = results["body"]
    settings = results["settings"]
    direction = "bidirectional" if body["bidirectional"] else "causal"
    shape = "This is a {} model with {num_hidden_layers} layers and width {hidden_size}".format(
        direction, **body
    )
    if results["kind"] == "pretrain":
        return (
            f"{shape}, pretrained with tilt_hf. It is meant for transfer experiments: freeze its "
            "body (everything except the embeddings and the head), train new embeddings on a "
            "target task, and measure how much the pretraining helps."
        )
    if not task_for_settings(settings).trains:
        return f"{shape}. tilt_hf scored it on the task {settings['task']} without training it."
    if settings["control"]:
        body_sentence = (
            "It is a control, which is a baseline for a pretrained model. Its body has "
            f"{CONTROLS[settings['control']].description}"
        )
    else:
        body_sentence = (
            "Its pretrained body (everything except the embeddings and the head) was "
            f"{'frozen' if settings['freeze_encoder'] else 'fine-tuned'}"
        )
    parts = (
        f" These parts of the body were still trained: {escape(', '.join(settings['trainable']))}."
    )
    return (
        f"{shape}. It was given a new head and trained with tilt_hf for the task "
        f"{settings['task']}. {body_sentence}.{parts if settings['trainable'] else ''}"
    )


def _transfer_hint(results: Results, name: str) -> str:
    target = [(PARSE if results["body"]["bidirectional"] else LM).name]
    if results["architecture"] is not None:
        target = [CLASSIFY.name, "--data", "palindrome"]
    command = ["tilt-hf", "transfer", "--model", name, "--task", *target]
    command += ["--output_dir", "transferred"]
    return f"To transfer it:\n\n{fenced(shlex.join(command), 'sh')}"


def _comparisons(results: Results, nearby: list[Results]) -> list[str]:
    blocks = []
    groups = comparisons(results, nearby)
    for lead, *others in groups:
        metric_names = (*_card_text(lead).metrics, "test_seen_in_training_rate")
        metrics = [name for name in metric_names if name in lead["metrics"]]
        rows = [
            [
                (run["settings"]["control"] or "pretrained")
                + (" (this model)" if run is results else ""),
                run["settings"]["seed"],
                *(run["metrics"].get(metric, "") for metric in metrics),
            ]
            for run in (lead, *others)
        ]
        blocks.append(
            f"### Comparison with controls on {escape(_data_name(lead))} (task "
            f"{lead['settings']['task']})"
        )
        blocks.append(
            table(["weights", "seed", *(name.replace("_", " ") for name in metrics)], rows)
        )
        present = {run["settings"]["control"] for run in (lead, *others)}
        if absent := [control for control in CONTROLS if control not in present]:
            blocks.append(f"No comparable runs were found for these controls: {', '.join(absent)}.")
    return (
        blocks
        if groups
        else ["No transfer of this model was found, so this card has no comparison with controls."]
    )


def _flatten(values: Json) -> list[tuple[str, object]]:
    rows = []
    for name, value in values.items():
        if isinstance(value, dict):
            rows += [(f"{name}: {key}", inner) for key, inner in _flatten(value)]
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
        f"### {title}\n\n{table(['name', 'value'], _flatten(values))}"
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
        "A name that starts with `./` refers to the author's own data, which is not "
        "published here. The tables above give its digests."
        if local
        else None,
        "On a CPU, this reproduces the weights exactly, given the same processor, number of "
        "threads and library versions. On a GPU, two runs may differ by rounding errors, "
        "which training amplifies.",
    ).rstrip()


def _limits(results: Results) -> list[str]:
    limits = ["This is one run of a small research model. Another seed gives other scores."]
    if "@" in results["body"]["encoder"] + results.get("model_code_sha256", ""):
        limits.append(
            "It needs the author's own code. If there is no folder `user_code` beside this card, "
            "that code is not published, and the model loads only for those who have it."
        )
    if results["kind"] == "pretrain" and results["source"]["kind"] == "language":
        limits.append("It has seen no natural language, and its words mean nothing.")
    elif results["kind"] == "pretrain" or task_for_settings(results["settings"]).data_format:
        if results["body"]["encoder"] in ENCODERS and not results["settings"].get("pack_length"):
            limits.append(
                "Its input must be split into words, with spaces between them. A word outside "
                "its vocabulary becomes the unknown token."
            )
        limits.append(
            "It carries the biases of its training text, and the licence of that text may also "
            "apply to it."
        )
    limits += _card_text(results).limits
    if results["kind"] == "transfer":
        limits.append(
            "Beating random weights does not show that learned structure transferred. The "
            "controls shuffled (the same weights, permuted) and random_norm (random weights with "
            "a trainable final norm) often beat them too."
        )
    return limits + [escape(note) for note in results["notes"]]


def transfers_near(run: Path, folders: Iterable[Path] = ()) -> list[Results]:
    """Return the results of finished transfer runs, for a model card to compare `run` with.

    It searches the folders next to the folder `run`, and everything under `folders`.
    """
    paths = set(run.resolve().parent.glob(f"*/{RESULTS}"))
    for folder in folders:
        require(folder.is_dir(), f"There is no folder {folder} to look for controls in.")
        paths |= set(folder.resolve().rglob(RESULTS))
    transfers = []
    for path in sorted(paths):
        try:
            results = RunFolder(path.parent).result().results
        except (TiltError, OSError):
            continue  # Another tool wrote this results.json.
        if results.get("kind") == "transfer":
            transfers.append(results)
    return transfers


def comparisons(results: Results, candidates: list[Results]) -> list[list[Results]]:
    """Group the runs that a model card compares, with one group for each downstream task.

    Each group starts with a run that trained this model on the task. Then come the `candidates`
    that differ from that run only in their seed, or in being a baseline such as a model with random
    weights.
    """
    if results["kind"] == "transfer":
        encoder = _encoder(results)
        leads = [results]
    else:
        encoder = results["encoder_sha256"]
        leads = [run for run in candidates if _encoder(run) == encoder and not _control(run)]
    groups: list[list[Results]] = []
    for lead in leads:
        if not any(lead in group for group in groups):
            arms = [
                run
                for run in candidates
                if run != lead and _encoder(run) in (None, encoder) and _same_recipe(run, lead)
            ]
            groups.append(
                [lead, *sorted(arms, key=lambda run: (_control(run), run["settings"]["seed"]))]
            )
    return groups


def _encoder(results: Results) -> str | None:
    return (results["model"] or {}).get("sha256")


def _control(results: Results) -> str:
    return results["settings"]["control"] or ""


def _same_recipe(first: Results, second: Results) -> bool:
    """Return whether two transfer runs had the same data and settings, so their scores compare.

    They may differ in their seeds, and in `control`, which swaps the pretrained weights for a
    baseline such as random ones.
    """
    ignored = {"control", "seed", "body_seed"}
    controls = filter(None, (CONTROLS.get(_control(run)) for run in (first, second)))
    if any(control.frozen is False for control in controls):
        ignored |= {"freeze_encoder", "trainable", "learning_rate"}

    def recipe(run: Results) -> object:
        settings = {k: v for k, v in with_defaults(run)["settings"].items() if k not in ignored}
        return settings, run["body"], run["data"].get("sha256")

    headline = task_for_settings(first["settings"]).headline.name
    split = "test" if f"test_{headline}" in first["metrics"] else "validation"
    return recipe(first) == recipe(second) and not measure_differences(
        [first, second], split, headline
    )
