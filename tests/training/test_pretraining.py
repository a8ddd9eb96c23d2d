import json
import math

import numpy as np
import pytest
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import MICRO_PRETRAIN, assert_same_weights, history, interrupted_after, weights
from tilt_hf import TiltConfig, TiltError, TiltForCausalLM, evaluate_run, pretrain
from tilt_hf.adapters import adapter_for
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.run import command_for
from tilt_hf.data.load import open_source
from tilt_hf.training.engine import hardware
from tilt_hf.training.engine.optimization import LearningRateSchedule

every_kind = pytest.mark.parametrize(
    "kind",
    [{"encoder": e, "objective": o} for e in ("transformer", "lstm") for o in ("clm", "mlm")],
    ids=lambda kind: "-".join(kind.values()),
)


def micro(folder, **settings):
    return pretrain(output_dir=folder, **MICRO_PRETRAIN | settings)


def test_the_loss_nears_the_optimum_and_does_not_pass_it(tmp_path):
    task = {"vocab_size": 6, "lengths": "4-6", "validation_sentences": 2000, "hidden_size": 32}
    metrics = micro(tmp_path, **task, max_steps=400, batch_size=32, learning_rate=1e-2).metrics
    assert -0.005 < metrics["validation_loss"] - metrics["optimal_loss"] < 0.03
    assert metrics["validation_closing_by_arc_length"]["3"]["accuracy"] > 0.95
    assert set(metrics["validation_closing_by_arc_length"]) == {"1", "3", "5", "7"}


def test_a_damaged_checkpoint_is_fallen_back_from(tmp_path, pretrained, caplog):
    with interrupted_after(9):
        micro(tmp_path, save_steps=3)
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {"checkpoint-6", "checkpoint-9"}
    damaged = tmp_path / "checkpoint-9/optimizer.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"\1\1\1\1")
    micro(tmp_path)
    assert "checkpoint-9" in caplog.text
    assert_same_weights(tmp_path, pretrained().output_dir)


@every_kind
def test_accumulating_equals_one_batch(kind, tmp_path):
    whole = micro(tmp_path / "whole", **kind, logging_steps=1)
    parts = micro(tmp_path / "parts", **kind, logging_steps=1, gradient_accumulation_steps=4)
    for name in ("loss", "grad_norm", "learning_rate"):
        assert history(parts.output_dir, name) == pytest.approx(
            history(whole.output_dir, name), 1e-4
        )


@every_kind
def test_a_saved_run_scores_the_same_again(kind, pretrained):
    run = pretrained(**kind)
    assert evaluate_run(run.output_dir) == run.metrics
    assert ("optimal_loss" in run.metrics) == (kind["objective"] == "clm")


def test_seeds_give_other_weights_and_other_sentences(tmp_path, pretrained):
    other = micro(tmp_path, seed=1)
    assert other.metrics["optimal_loss"] != pretrained().metrics["optimal_loss"]
    name = "tilt.embeddings.weight"
    assert (weights(tmp_path)[name] - weights(pretrained().output_dir)[name]).std() > 0.2


def test_training_reads_the_datasets_sentences_in_order():
    source = open_source(PretrainConfig(output_dir="unused"))
    for start in (0, 64, 4150, 9000, 64):
        expected = source.language.sentences("train", start, start + 64).ids
        assert source.training(start, start + 64).tolist() == expected.tolist()


def test_a_finished_run_is_left_alone_and_other_settings_are_refused(tmp_path):
    first = micro(tmp_path)
    times = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert micro(tmp_path, save_steps=1, mixed_precision="bf16") == first
    with pytest.raises(TiltError, match="learning_rate.*0.003.*0.5"):
        micro(tmp_path, learning_rate=0.5)
    with pytest.raises(TiltError, match=r"source\.name.*zipf_nesting_dependency.*zipf"):
        micro(tmp_path, source="zipf")
    assert times == {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}


def test_a_folder_that_is_not_ours_or_is_in_use_is_refused(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(TiltError, match="Another process"):
        micro(tmp_path)
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(TiltError, match="not empty"):
        micro(tmp_path)
    with pytest.raises(TiltError, match="is a file"):
        micro(tmp_path / "config.json")
    assert (tmp_path / "config.json").read_text() == "mine"


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path):
    with pytest.raises(TiltError, match=r"NaN.*checkpoint-\d+.*learning_rate"):
        micro(tmp_path, learning_rate=1e5, save_steps=1, max_steps=50)
    assert not (tmp_path / "results.json").exists()
    checkpoints = list(tmp_path.glob("checkpoint-*"))
    assert checkpoints
    for checkpoint in checkpoints:
        assert all(
            p.isfinite().all() for p in TiltForCausalLM.from_pretrained(checkpoint).parameters()
        )


def test_progress_and_trackers(tmp_path, capsys):
    micro(tmp_path, report_to="tensorboard", logging_steps=4, quiet=False)
    shown = capsys.readouterr().err
    assert all(part in shown for part in ("tokens/s", " left", "validation loss", "(optimum "))
    [path] = (tmp_path / "tilt_hf").iterdir()
    events = EventAccumulator(str(path)).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(
        history(tmp_path, "loss")
    )


def test_the_paper_preset_is_noams_schedule():
    settings = PretrainConfig(output_dir="unused", preset="paper")
    schedule = LearningRateSchedule.from_settings(settings, settings.max_steps)
    for step in (1, 100, 4000, 4001, 100_000):
        noam = 300**-0.5 * min(step**-0.5, step * 4000**-1.5)
        assert settings.learning_rate * schedule(step - 1) == pytest.approx(noam)
    assert settings.max_steps * settings.batch_size == 12_800_000


def test_the_other_schedules():
    shares = {
        kind: list(map(LearningRateSchedule(kind, 2, 6), range(6)))
        for kind in ("linear", "constant", "cosine")
    }
    assert shares["linear"] == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert shares["constant"] == [0.5, 1, 1, 1, 1, 1]
    assert shares["cosine"][2:] == pytest.approx(np.cos(np.arange(4) * math.pi / 8) ** 2)


@pytest.mark.parametrize(
    ("has_bf16", "width", "expected"), [(True, 300, "bf16"), (True, 64, "no"), (False, 300, "no")]
)
def test_bf16_is_chosen_only_where_it_is_fast(has_bf16, width, expected, monkeypatch):
    monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: has_bf16)
    settings = PretrainConfig(output_dir="unused", use_cpu=True)
    assert (
        hardware.choose_precision(settings, adapter_for(TiltConfig(hidden_size=width))) == expected
    )


def test_one_process_can_change_precision_between_runs(tmp_path):
    runs = [micro(tmp_path / name, mixed_precision=name) for name in ("bf16", "no")]
    assert [run.results["environment"]["mixed_precision"] for run in runs] == ["bf16", "no"]
    rounded, exact = (run.metrics["validation_loss"] for run in runs)
    assert 0 < abs(rounded - exact) < 0.02


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"source": "zipf_nested_dependency"}, "zipf_nesting_dependency"),
        ({"source": "zipf_flat_dependency", "open_probability": 0.9}, "open_probability"),
        ({"preset": "tyni"}, "tiny"),
        ({"max_step": 3}, "max_steps"),
        ({"max_steps": 0}, "max_steps.* 1"),
        ({"max_steps": "3"}, "max_steps.*'3'"),
        ({"learning_rate": float("nan")}, "learning_rate.*nan"),
        ({"hidden_size": 15}, "15.*num_attention_heads"),
        ({"gradient_accumulation_steps": 3}, "batch_size 8.*gradient_accumulation_steps"),
        ({"report_to": "tensorbored"}, "tensorboard"),
        ({"mixed_precision": "fp16", "use_cpu": True}, "fp16.*GPU"),
        ({"mask_replace_prob": 0.95}, "mask_replace_prob"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises(TiltError, match=message):
        micro(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_newer_run_folder_is_refused_by_name(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(TiltError, match="format version 99"):
        micro(tmp_path)


def test_the_command_keeps_a_shape_that_overrules_model_size():
    settings = PretrainConfig.preview(model_size="mini", num_hidden_layers=2)
    words = command_for(settings)[2:]
    assert words[-4:] == ["--model_size", "mini", "--num_hidden_layers", "2"]
