"""Tests the task `answers`, and stopping a run once it has solved its task."""

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config

from tests.helpers import MICRO, MICRO_SHAPE, assert_same_weights, history, interrupted_after
from tilt_hf import TiltError, evaluate_run, load_artlang, pretrain
from tilt_hf.adapters import adapter_for
from tilt_hf.config.presets import SEQUENCE_TASK_NAMES
from tilt_hf.synthetic.registry import SEQUENCE_TASKS

RECALL = {"vocab_size": 8, "lengths": 16, "num_kv_pairs": 2}
SHORT = MICRO | MICRO_SHAPE | {"validation_sentences": 50}
EASY = SHORT | {"encoder": "lstm", "lengths": "1-2", "learning_rate": 3e-2, "batch_size": 32}
EASY |= {"max_steps": 300, "eval_steps": 10, "stop_accuracy": 1.0, "warmup_steps": 5}


@pytest.fixture(scope="module")
def recall(tmp_path_factory):
    return pretrain("mqar", tmp_path_factory.mktemp("recall"), **SHORT | RECALL | {"max_steps": 60})


@pytest.mark.parametrize("changes", [{}, {"lengths": "20-30", "num_kv_pairs": 3}])
def test_accuracy_counts_the_answers_alone(changes, recall):
    options = {"language_options": ["num_kv_pairs=3"], "lengths": "20-30"} if changes else {}
    metrics = evaluate_run(recall, task="answers", num_examples=40, **options)
    model, right, losses = AutoModelForCausalLM.from_pretrained(recall.output_dir), [], []
    for row in load_artlang("mqar", "test", num_held_out=40, **RECALL | changes):
        logits = model(torch.tensor([[2, *row["input_ids"]]])).logits[0].log_softmax(-1)
        for scores, label in zip(logits, row["labels"], strict=False):
            if label != -100:
                right.append(scores.argmax().item() == label)
                losses.append(-scores[label].item())
    assert 0 < sum(right) < len(right) == metrics["test_answers"] == 40 * (3 if changes else 2)
    assert metrics["test_accuracy"] == sum(right) / len(right)
    assert metrics["test_loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)
    assert (metrics["test_chance_accuracy"], metrics["is_as_trained"]) == (1 / 4, not changes)


def test_the_run_and_the_task_agree_on_validation(recall):
    metrics = evaluate_run(recall, task="answers", num_examples=50)
    assert metrics["validation_accuracy"] == recall.metrics["validation_accuracy"]


def test_a_task_that_does_not_fit_the_language_is_refused(recall, pretrained):
    for task in ("lm", "pairs"):
        with pytest.raises(TiltError, match="answers"):
            evaluate_run(recall, "source", task=task)
    for run, data in ((pretrained(), None), (recall, "parity_check")):
        with pytest.raises(TiltError, match=r"parity_check"):
            evaluate_run(run, data, task="answers")


def test_a_model_that_prefers_no_word_is_not_always_right():
    model = AutoModelForCausalLM.from_config(GPT2Config(vocab_size=9, n_embd=12, n_layer=1))
    torch.nn.init.zeros_(model.lm_head.weight)
    ids = torch.tensor([[2, 5, 6, 7]])
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    assert not adapter_for(model.config).score_tokens(model, batch)[1].any()


def test_a_run_stops_at_its_first_solved_validation(tmp_path):
    run = pretrain("parity_check", tmp_path / "whole", **EASY)
    accuracies, steps = (
        history(run.output_dir, "validation_accuracy"),
        run.results["compute"]["steps"],
    )
    assert max(accuracies[:-1]) < accuracies[-1] == 1
    assert steps == 10 * len(accuracies) < 300
    assert not run.results.get("warnings")

    with interrupted_after(7):
        pretrain("parity_check", tmp_path / "resumed", save_steps=7, **EASY)
    pretrain("parity_check", tmp_path / "resumed", **EASY)
    assert_same_weights(tmp_path / "resumed", tmp_path / "whole")
    with pytest.raises(TiltError, match="eval_steps"):
        pretrain("parity_check", tmp_path / "whole", **EASY | {"eval_steps": 7})
    with pytest.raises(TiltError, match="stop_accuracy"):
        pretrain("zipf", tmp_path / "other", **EASY)


def test_the_settings_know_every_sequence_task():
    assert set(SEQUENCE_TASK_NAMES) == set(SEQUENCE_TASKS)
