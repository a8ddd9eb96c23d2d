"""These tests cover callbacks, custom metrics, gradient checkpointing and trackers."""

import json
import sys
from collections import Counter
from types import ModuleType

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import TrainerCallback

from tests.helpers import (
    MICRO,
    MICRO_PRETRAIN,
    assert_same_weights,
    history,
    interrupted_after,
    python,
)
from tests.study.tools import micro_study
from tilt_hf import Study, TiltError, evaluate_run, pretrain, transfer
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.analysis.verdicts import judge
from tilt_hf.user_code import code_digest

CLASSIFY = MICRO | {"task": "classify", "data": "parity", "train_size": 32, "max_steps": 4}


@pytest.fixture(params=["pretrain", "transfer"])
def train(request, pretrained, corpus):
    """Return a function that runs a pretraining or a transfer, given a folder and settings."""
    if request.param == "pretrain":
        return lambda folder, **more: pretrain(output_dir=folder, **MICRO_PRETRAIN | more)
    return lambda folder, **more: transfer(pretrained(), folder, data=corpus, **MICRO | more)


class Recorder(TrainerCallback):
    def __init__(self):
        self.events = Counter()
        self.logged = {}

    def __getattribute__(self, name):
        if not name.startswith("on_"):
            return super().__getattribute__(name)

        def record(args, state, control, model, logs=None, **kwargs):
            assert model is not None
            self.events[name] += 1
            self.logged |= {(key, state.global_step): v for key, v in (logs or {}).items()}

        return record


class Requests(TrainerCallback):
    def __init__(self, **flags):
        self.flags = flags

    def on_step_end(self, args, state, control, **kwargs):
        for flag, step in self.flags.items():
            if state.global_step == step:
                setattr(control, flag, True)


def test_a_callback_gets_trainers_events_and_changes_nothing(train, tmp_path):
    recorder = Recorder()
    run = train(tmp_path / "watched", callbacks=[recorder], eval_steps=5, save_steps=4)
    train(tmp_path / "plain", eval_steps=5)
    assert_same_weights(tmp_path / "watched", tmp_path / "plain")
    counts = {"on_train_begin": 1, "on_train_end": 1, "on_evaluate": 3, "on_save": 2}
    counts |= dict.fromkeys(["on_step_begin", "on_pre_optimizer_step", "on_step_end"], 12)
    assert {name: recorder.events[name] for name in counts} == counts
    assert recorder.logged["eval_loss", 12] == history(run.output_dir, "validation_loss")[-1]
    assert recorder.logged["loss", 12] == history(run.output_dir, "loss")[-1]


def test_a_transfer_tells_callbacks_of_each_epoch(pretrained, corpus, tmp_path):
    recorder = Recorder()
    settings = MICRO | {"max_steps": None, "num_train_epochs": 3, "batch_size": 64}
    run = transfer(pretrained(), tmp_path, data=corpus, callbacks=[recorder], **settings)
    assert recorder.events["on_epoch_begin"] == recorder.events["on_epoch_end"] == 3
    assert recorder.logged["epoch", 8] == 2
    assert recorder.logged["test_loss", 12] == run.metrics["test_loss"]


def test_a_callback_may_ask_to_validate_save_and_stop(train, tmp_path):
    requests = Requests(should_evaluate=2, should_save=3, should_training_stop=7)
    with interrupted_after(3):
        train(tmp_path, callbacks=[requests])
    run = train(tmp_path, callbacks=[requests])
    assert run.results["compute"]["steps"] == 7
    assert run.curves()["validation_loss"].dropna().index.tolist() == [2, 7]


def test_a_finished_run_is_not_passed_off_as_one_with_other_callbacks(train, tmp_path):
    run = train(tmp_path, callbacks=[Requests(should_training_stop=5)])
    assert train(tmp_path, callbacks=[Requests(should_training_stop=5)]) == run
    assert train(tmp_path) == run
    with pytest.raises(TiltError, match="callbacks"):
        train(tmp_path, callbacks=[Requests(should_training_stop=9)])


def test_gradient_checkpointing_repeats_the_layers_and_changes_no_weight(train, tmp_path):
    class CountPasses(TrainerCallback):
        passes = 0

        def on_train_begin(self, args, state, control, model, **kwargs):
            def count(module, inputs):
                self.passes += module.training

            model.tilt.encoder.layers[0].feed_forward.register_forward_pre_hook(count)

    counters = {flag: CountPasses() for flag in (False, True)}
    for flag, counter in counters.items():
        train(tmp_path / str(flag), gradient_checkpointing=flag, dropout=0.1, callbacks=[counter])
    assert (counters[False].passes, counters[True].passes) == (12, 24)
    assert history(tmp_path / "True", "loss") == pytest.approx(
        history(tmp_path / "False", "loss"), rel=1e-4
    )


def test_tensorboard_gets_trainers_names_and_what_a_callback_adds(train, tmp_path):
    class AddsToLog(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            logs["mine"] = 7.0

    run = train(
        tmp_path,
        report_to="tensorboard",
        project="brackets",
        run_name="first",
        callbacks=[AddsToLog],
    )
    events = EventAccumulator(str(tmp_path / "brackets/first")).Reload()
    assert {"train/loss", "train/learning_rate", "train/mine"} <= set(events.Tags()["scalars"])
    for tag, name in {"eval/loss": "validation_loss", "test/loss": "test_loss"}.items():
        if name in run.metrics:
            assert events.Scalars(tag)[-1].value == pytest.approx(run.metrics[name])


TRACKIO = """
import json, os, sqlite3, sys
import tilt_hf

settings = {"preset": "tiny", "max_steps": 2, "quiet": True, "report_to": "trackio"}
settings |= {"project": "brackets", "batch_size": 8}
model = tilt_hf.pretrain("zipf", "model", validation_sentences=5, hidden_size=8, **settings)
settings |= {"data": sys.argv[1], "learning_rates": [0.01, 0.02], "run_name": "mine"}
run = tilt_hf.transfer(model, "run", **settings)
logged = {}
database = sqlite3.connect(os.environ["TRACKIO_DIR"] + "/brackets.db")
for name, metrics in database.execute("SELECT run_name, metrics FROM metrics"):
    logged.setdefault(name, {}).update(json.loads(metrics))
print(json.dumps([logged, model.metrics, run.metrics]))
"""


def test_trackio_gets_the_named_project_with_a_run_for_each_rate(corpus, tmp_path):
    logged, model, run = python(
        TRACKIO, corpus, cwd=tmp_path, env={"TRACKIO_DIR": str(tmp_path / "trackio")}
    )
    assert logged.keys() == {"model", "mine", "mine-0.01", "mine-0.02"}
    assert logged["model"]["eval/loss"] == model["validation_loss"]
    assert logged["mine"]["test/loss"] == run["test_loss"]
    assert {"train/loss", "eval/loss"} <= logged["mine-0.01"].keys()


def share_of_ones(prediction):
    guesses = prediction.predictions.argmax(-1)
    return {"ones": guesses.mean(), "accuracy": (guesses == prediction.label_ids).mean()}


def test_a_users_metrics_reach_the_results_and_the_card(pretrained, tmp_path):
    run = transfer(pretrained(), tmp_path, compute_metrics=share_of_ones, **CLASSIFY)
    lines = (tmp_path / "test_predictions.jsonl").read_text().splitlines()
    assert run.metrics["test_ones"] == np.mean([json.loads(line)["prediction"] for line in lines])
    assert run.metrics["test_custom_accuracy"] == run.metrics["test_accuracy"]
    assert history(tmp_path, "validation_ones")
    assert "test_ones" in (tmp_path / "README.md").read_text("utf-8").replace("\\", "")
    assert evaluate_run(run, compute_metrics=share_of_ones)["test_ones"] == run.metrics["test_ones"]
    with pytest.raises(TiltError, match="compute_metrics"):
        transfer(pretrained(), tmp_path, compute_metrics=lambda _: {"ones": 0}, **CLASSIFY)


@pytest.mark.parametrize(
    "settings", [{}, {"tokenizer": "bpe", "vocab_size": 260, "pack_length": 16}]
)
def test_a_language_models_metrics_get_logits_lined_up_with_labels(
    settings, pretrained, corpus, tmp_path
):
    def from_logits(prediction):
        scores = prediction.predictions[:, :-1]
        labels = prediction.label_ids[:, 1:]
        chosen = np.take_along_axis(scores, labels.clip(0)[..., None], -1)[labels != -100]
        return {"nats": -chosen.mean(), "targets": len(chosen)}

    run = transfer(
        pretrained(),
        tmp_path,
        data=corpus,
        compute_metrics=from_logits,
        preprocess_logits_for_metrics=lambda logits, labels: logits.log_softmax(-1),
        **MICRO | settings,
    )
    assert run.metrics["test_targets"] == run.metrics["test_tokens"]
    assert run.metrics["test_nats"] == pytest.approx(
        run.metrics["test_loss"], rel=0.02 if settings else 1e-5
    )


def test_too_many_logits_are_refused_before_training(pretrained, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("tilt_hf.tasks.user_metrics._MAX_LOGITS", 1000)
    with pytest.raises(TiltError, match="preprocess_logits_for_metrics"):
        transfer(
            pretrained(), tmp_path / "run", data=corpus, compute_metrics=share_of_ones, **MICRO
        )
    assert not (tmp_path / "run").exists()


METRICS = """
def spread(prediction):
    return {"spread": float(prediction.predictions.std())}
"""


def test_a_studys_claim_compares_a_users_metric_in_its_declared_direction(
    corpus, in_process, tmp_path
):
    (tmp_path / "metrics.py").write_text(METRICS)
    target = {"data": "parity", "train_size": 16, "learning_rate": 1e-3}
    target["compute_metrics"] = f"{tmp_path}/metrics.py:spread"
    claim = {"better": "zipf_nesting_dependency", "than": "scratch", "metric": "spread"}
    directions = []
    for direction in ("higher", "lower"):
        targets = {"parity": target | {"metrics": {"spread": direction}}}
        design = micro_study(
            corpus, seeds=2, targets=targets, controls=["scratch"], claims={"c": {"all": claim}}
        )
        with pytest.raises(TiltError, match="trust_code"):
            Study(design, tmp_path / "study")
        assert Study(design, tmp_path / "study", trust_code=True).run(quiet=True)["failed"] == 0
        opened = Study.open(tmp_path / "study")
        [verdict] = judge(Scores(opened._folder, opened._plan))
        directions.append(verdict.evidence[0].direction)
    means = opened.results().groupby("source")["test_spread"].mean()
    is_higher = means["zipf_nesting_dependency"] > means["scratch"]
    assert directions == ["supported", "contradicted"][:: 1 if is_higher else -1]
    assert "spread" in opened.report().read_text("utf-8")


HELPER = """
import functools
def plain(): return {0}
@functools.cache
def cached(): return {0}
class Base:
    def __call__(self): return {0}
class Scorer(Base): pass
"""


@pytest.mark.parametrize(
    "definition",
    [
        "def f(*, top={0}): return top",
        "table = np.zeros(5000); table[2500] = {0}\ndef f(): return table",
        "def f(): return scoring.plain()",
        "from scoring import plain\ndef f(): return plain()",
        "from scoring import cached\ndef f(): return cached()",
        "inner = functools.partial(scoring.plain)\ndef f(): return inner()",
        "scorer = scoring.Scorer()\ndef f(): return scorer()",
    ],
)
def test_a_functions_digest_covers_what_it_uses_and_not_its_folder(definition, monkeypatch):
    def digest(value, folder):
        helper = ModuleType("scoring")
        helper.__file__ = f"/{folder}/scoring.py"
        exec(HELPER.format(value), vars(helper))
        monkeypatch.setitem(sys.modules, "scoring", helper)
        namespace = {"__name__": "__main__"}
        exec(f"import functools, scoring, numpy as np\n{definition.format(value)}", namespace)
        return code_digest(namespace["f"])

    assert digest(1, "here") == digest(1, "there") != digest(2, "here")
