"""This module writes the report's section on the experimental setup, from what the runs saved."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tilt_hf.measures import flop_per_token
from tilt_hf.runs import Results
from tilt_hf.study.analysis.groups import distinct
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.folder import DONE
from tilt_hf.study.progress import format_duration, training_seconds
from tilt_hf.study.report.formats import Block, Paragraph, Table
from tilt_hf.study.report.wording import counted_noun, format_range, join_sentences


def provenance(scores: Scores) -> Iterator[Block]:
    """Yield tables of the pretraining data, training settings and notes, and the training time."""
    runs = [scores.records[run]["results"] for run, state in scores.states.items() if state == DONE]
    if not runs:
        return
    notes = Counter(note for run in runs for note in run["notes"])
    note_rows = [[note, f"{count:,}"] for note, count in notes.items()]
    caption = "Notes that the runs recorded about their data and settings."
    note_table = Table("notes", caption, ["note", "runs"], note_rows, is_detail=True)
    yield from (table for table in (_sources(scores), _recipes(scores), note_table) if table.rows)
    setups = " or ".join(distinct(_setup(run["environment"]) for run in runs))
    seconds = sum(map(training_seconds, runs))
    training = (
        f"Training took {format_duration(seconds)} in all." if seconds else "Nothing was trained."
    )
    yield Paragraph(f"{training} The runs used the device {setups}.")


def _sources(scores: Scores) -> Table:
    runs_by_arm: dict[tuple[str, str], list[Results]] = defaultdict(list)
    for arm in scores.cells:
        if not arm.is_control and arm.step is None:
            runs_by_arm[arm.encoder, arm.source] += [
                _with_pretrained_body(scores, cell.run) for cell in scores.choice(arm).cells
            ]
    rows = [
        [*map(scores.plan.look.label, names), *_pretraining(runs)]
        for names, runs in runs_by_arm.items()
        if runs
    ]
    header = [
        "encoder",
        "source",
        "pretrained on",
        "architecture, layers × width",
        "tokens",
        "FLOP",
    ]
    caption = join_sentences(
        "Pretrained models, with the number of tokens and of floating-point operations (FLOP) in "
        "one pretraining run.",
        "A name that starts with ./ is a local file, and not the published corpus of that name."
        * any(row[2].startswith("./") for row in rows),
    )
    return Table("sources", caption, header, rows, labels=4)


def _with_pretrained_body(scores: Scores, run: str) -> Results:
    """Return a run's results, with the model's dimensions as they were during pretraining.

    They differ from the run's own if the setting `grow_into` enlarged the model afterwards.
    """
    results = scores.records[run]["results"]
    pretraining = results["pretraining"] or {}
    earlier = scores.model_record(run).get("results", {})
    return results | {"body": pretraining.get("body") or earlier.get("body") or results["body"]}


def _pretraining(runs: list[Results]) -> list[str]:
    """Return the table cells for a pretrained model: its data, shape, tokens and FLOP."""
    body = "{encoder}, {num_hidden_layers} × {hidden_size}".format(**runs[0]["body"])
    pretrainings = [run["pretraining"] for run in runs if run["pretraining"]]
    if not pretrainings:
        return [runs[0]["model"]["name"], body, "", ""]
    source = pretrainings[0]["source"]
    computes = [pretraining["compute"] for pretraining in pretrainings]
    name = ", ".join(filter(None, (source["name"], source.get("perturb"))))
    flop = max(compute["tokens"] * flop_per_token(compute) for compute in computes)
    return [name, body, format_range(compute["tokens"] for compute in computes), f"{flop:.1e}"]


def _recipes(scores: Scores) -> Table:
    label = scores.plan.look.label
    runs_by_stage: dict[tuple[str, str], list[Results]] = defaultdict(list)
    for arm in scores.cells:
        for cell in scores.choice(arm).cells:
            run = scores.records[cell.run]["results"]
            earlier = scores.model_record(cell.run).get("results", {})
            if earlier.get("kind") == "pretrain":
                runs_by_stage["pretraining", label(arm.encoder)].append(earlier)
            if run["compute"].get("steps"):
                body = "frozen" if run["settings"]["freeze_encoder"] else "fine-tuned"
                runs_by_stage[f"{label(arm.target)}, {body}", label(arm.encoder)].append(run)
    rows = [[*names, *_recipe(runs)] for names, runs in runs_by_stage.items()]
    header = [
        "stage",
        "encoder",
        "optimizer, schedule",
        "steps",
        "batch size",
        "peak learning rate",
    ]
    caption = "Training settings of the runs whose scores are reported."
    return Table("recipes", caption, header, rows, labels=3)


def _recipe(runs: list[Results]) -> list[str]:
    settings = [run["settings"] for run in runs]
    rates = {
        run["learning_rate"]["chosen"]
        if "learning_rate" in run
        else run["settings"]["learning_rate"]
        for run in runs
    }
    optimizers = distinct(
        f"{run_settings.get('optimizer') or 'adamw'}, {run_settings['lr_scheduler_type']}"
        for run_settings in settings
    )
    return [
        "; ".join(optimizers),
        format_range(run["compute"]["steps"] for run in runs),
        format_range(run_settings["batch_size"] for run_settings in settings),
        ", ".join(f"{rate:g}" for rate in sorted(rates)),
    ]


def _setup(environment: Results) -> str:
    precision = environment["mixed_precision"].replace("no", "fp32")
    threads = counted_noun(environment["threads"], "thread")
    versions = environment["versions"]
    packages = f"tilt_hf {versions['tilt_hf']}, torch {versions['torch']}"
    return f"{environment['device']} ({threads}, {precision}, {packages})"
