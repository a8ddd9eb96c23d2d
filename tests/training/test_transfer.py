import json
import math
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import (
    MICRO,
    MICRO_PRETRAIN,
    MICRO_SHAPE,
    assert_same_weights,
    history,
    interrupted_after,
    loaded_task,
    weights,
)
from tilt_hf import TiltError, evaluate_run, pretrain, transfer, transplant
from tilt_hf.tasks.language_modelling import LanguageModelling
from tilt_hf.tasks.metrics import Perplexity


@pytest.fixture
def micro(pretrained, corpus, tmp_path):
    def run(name="run", model=None, **settings):
        return transfer(
            model or pretrained(), tmp_path / name, **MICRO | {"data": corpus} | settings
        )

    return run


def body(tensors):
    return {name: tensor for name, tensor in tensors.items() if name.startswith("tilt.encoder.")}


def changed(before, after):
    return {name for name in after if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("encoder", ["transformer", "lstm"])
@pytest.mark.parametrize("control", [None, "shuffled", "random", "random_norm", "scratch"])
def test_each_arm_trains_exactly_what_it_should(encoder, control, micro, pretrained):
    source = pretrained(encoder).output_dir
    run = micro(model=source, control=control)
    kind = {None: "pretrained", "shuffled": "shuffled"}.get(control, "random")
    start = transplant(
        source, AutoTokenizer.from_pretrained(run.output_dir), weights=kind
    ).state_dict()
    end = weights(run.output_dir)

    expected = set(end) - set(body(end))
    if control == "scratch":
        expected = set(end)
    elif control == "random_norm":
        expected |= {name for name in end if "final_norm" in name or "projection" in name}
    assert changed(start, end) == expected
    assert (not changed(weights(source), body(end))) == (control is None)
    assert run.results["compute"]["frozen_tensors_verified"] == len(end) - len(expected)


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_random_as_a_model_is_the_control_of_that_shape(dropout, micro):
    """The checkpoint has another vocabulary and no dropout, which must not shape the batches."""
    assert_same_weights(
        micro("model", "random", dropout=dropout, **MICRO_SHAPE).output_dir,
        micro("control", control="random", dropout=dropout).output_dir,
    )


def test_named_parts_or_the_whole_body_can_train(micro, pretrained):
    source = weights(pretrained().output_dir)
    partly = body(weights(micro("partly", trainable=["norms", "layers.1"]).output_dir))
    assert changed(source, partly) == {name for name in partly if "norm" in name or ".1." in name}
    assert changed(source, body(weights(micro("tuned", freeze_encoder=False).output_dir))) == set(
        partly
    )


def test_perplexity_by_hand():
    scores = Perplexity().compute(losses=[math.log(2), 3 * math.log(32)], tokens=[1, 3])
    assert scores == pytest.approx({"loss": math.log(16), "perplexity": 16, "tokens": 4})


def test_perplexity_equals_one_sentence_at_a_time_from_the_saved_files(micro, corpus):
    run = micro(vocab_size=20, dropout=0.3)
    model = AutoModelForCausalLM.from_pretrained(run.output_dir)
    tokenizer = AutoTokenizer.from_pretrained(run.output_dir)
    lines = (corpus / "test.txt").read_text().splitlines()
    losses = []
    for line in lines:
        ids = torch.tensor([*tokenizer(line).input_ids, tokenizer.eos_token_id])
        logits = model(ids[None]).logits[0, :-1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum").item())
    words = " ".join(lines).split()

    assert run.metrics["test_tokens"] == len(words) + len(lines)
    assert run.metrics["test_perplexity"] == pytest.approx(
        math.exp(sum(losses) / (len(words) + len(lines)))
    )
    assert run.metrics["vocabulary_size"] == 22
    unknown = sum(word not in tokenizer.get_vocab() for word in words)
    assert run.metrics["test_unknown_rate"] == unknown / len(words) > 0
    saved = (run.output_dir / "test_predictions.jsonl").read_text().splitlines()
    assert [json.loads(line)["loss"] for line in saved] == pytest.approx(losses, rel=1e-5)


def test_the_penn_treebank_has_its_published_sizes(shared_data):
    shared_data("ptb")
    task = loaded_task()
    batches = (task.collate(s, np.arange(len(task.lengths[s]))) for s in ("validation", "test"))
    assert [int((batch["labels"] != -100).sum()) for batch in batches] == [73_760, 82_430]
    assert task.facts() == {"vocabulary_size": 10_000}


def test_evaluate_rescores_a_run_or_scores_a_new_file_whole(micro, corpus, tmp_path):
    shutil.copy(corpus / "train.txt", tmp_path / "one.txt")
    run = micro(data=tmp_path / "one.txt")
    assert evaluate_run(run.output_dir) == run.metrics
    assert evaluate_run(run.output_dir, corpus / "train.txt") == run.metrics
    (tmp_path / "long.txt").write_text("<0 0> " * 400 + "\n\nnew\n")
    assert evaluate_run(run.output_dir, tmp_path / "long.txt")["test_tokens"] == 803
    (tmp_path / "one.txt").write_text("a\nb\nc\n")
    with pytest.raises(TiltError, match="has changed since this run"):
        evaluate_run(run.output_dir)


def test_the_best_validation_is_kept_and_patience_starts_after_the_warm_up(micro, tmp_path):
    data = tmp_path / "overfit"
    data.mkdir()
    for split, text in {"train": "a b\n" * 8, "dev": "b a a", "test": "a b b"}.items():
        (data / f"{split}.txt").write_text(text)
    settings = {
        "data": data,
        "max_steps": 99,
        "warmup_steps": 30,
        "learning_rate": 0.1,
        "save_steps": 1,
    }
    run = micro("whole", **settings)
    losses = history(run.output_dir, "validation_loss")
    compute = run.results["compute"]
    assert run.metrics["validation_loss"] == min(losses) < losses[-1]
    assert (compute["best_step"], compute["steps"]) == (losses.index(min(losses)) + 1, 33)
    assert evaluate_run(run.output_dir) == run.metrics
    with interrupted_after(32):
        micro("broken", **settings)
    assert micro("broken", **settings).results["compute"]["steps"] == 33
    assert_same_weights(run.output_dir, tmp_path / "broken")


def test_a_run_that_ends_at_its_best_scores_each_split_once(micro, monkeypatch):
    scored = []
    score = LanguageModelling.score

    def counted(task, model, split):
        scored.append(split)
        return score(task, model, split)

    monkeypatch.setattr(LanguageModelling, "score", counted)
    run = micro(eval_steps=MICRO["max_steps"])
    assert scored == ["validation", "test"]
    assert evaluate_run(run.output_dir) == run.metrics


def test_accumulating_equals_one_batch(micro):
    whole, parts = (micro(str(n), gradient_accumulation_steps=n, logging_steps=1) for n in (1, 4))
    for name in ("loss", "grad_norm"):
        assert history(parts.output_dir, name) == pytest.approx(
            history(whole.output_dir, name), 1e-4
        )


def test_test_data_chooses_nothing(micro, corpus, tmp_path):
    other = shutil.copytree(corpus, tmp_path / "other")
    (other / "test.txt").write_text("<1 <1 <1 <1 new\n")
    assert_same_weights(micro("one").output_dir, micro("two", data=other).output_dir)


def test_a_run_follows_content_not_paths(micro, corpus, pretrained, tmp_path):
    first = micro()
    moved = shutil.copytree(corpus, tmp_path / "moved")
    assert (
        micro(model=shutil.copytree(pretrained().output_dir, tmp_path / "m"), data=moved) == first
    )
    assert str(tmp_path.parent) not in json.dumps(first.results)
    (moved / "test.txt").write_text("<1 <1 <1 <1 <1\n")
    with pytest.raises(TiltError, match=r"data\.sha256\.test is"):
        micro(data=moved)


def test_a_non_finite_loss_stops_the_run(micro, tmp_path):
    with pytest.raises(TiltError, match="NaN.*learning_rate"):
        micro(control="scratch", learning_rate=1e6, save_steps=1, max_steps=50)
    for checkpoint in (tmp_path / "run").glob("checkpoint-*"):
        assert all(tensor.isfinite().all() for tensor in weights(checkpoint).values())
    assert not (tmp_path / "run/results.json").exists()


def test_trackers_are_reached(micro):
    assert list(micro(report_to="tensorboard").output_dir.rglob("events.out.tfevents*"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"control": "shufled"}, "shuffled"),
        ({"data": "ptbb"}, r"\bptb\b"),
        ({"data": "no/such/file.txt"}, "no/such/file.txt"),
        ({"encoder": "lstm"}, "encoder is lstm"),
        ({"model": "random", "control": "shuffled"}, "shuffled.*random"),
        ({"control": "scratch", "freeze_encoder": True}, "freeze_encoder"),
        ({"trainable": "layers.7"}, "'layers.7'"),
        ({"num_train_epochs": 2}, "num_train_epochs"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(settings, message, micro, tmp_path):
    with pytest.raises(TiltError, match=message):
        micro(**settings)
    assert not (tmp_path / "run").exists()


def test_unfit_data_and_models_are_refused(micro, pretrained, corpus, tmp_path):
    (tmp_path / "empty.txt").write_text(" \n\n")
    with pytest.raises(TiltError, match="empty.txt"):
        micro(data=tmp_path / "empty.txt")
    with pytest.raises(TiltError, match="task lm"):
        micro(model=pretrained(objective="mlm"))
    with pytest.raises(TiltError, match="is not a checkpoint"):
        micro(model=corpus)

    copy = shutil.copytree(pretrained().output_dir, tmp_path / "copy")
    save_file(dict(list(weights(pretrained().output_dir).items())[3:]), copy / "model.safetensors")
    with pytest.raises(TiltError, match="is damaged or has been replaced"):
        micro(model=copy)
    for name in ("results.json", "run.json"):
        (copy / name).unlink()
    with pytest.raises(TiltError, match="lacks weights"):
        micro(model=copy)
    (copy / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(TiltError, match="Cannot load the checkpoint"):
        micro(model=copy)
    shutil.copy(pretrained().output_dir / "run.json", copy)
    with pytest.raises(TiltError, match="is unfinished"):
        micro(model=copy)


def test_scoring_training_text_is_refused(micro, corpus):
    run = micro()
    assert run.metrics["test_seen_in_training_rate"] < 0.2
    with pytest.raises(TiltError, match="100%.*test"):
        evaluate_run(run.output_dir, corpus / "train.txt")


def test_a_folder_may_be_named_like_a_control_or_a_language(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "zipf").mkdir()
    source = pretrain("zipf", "scratch", **MICRO_PRETRAIN)
    assert evaluate_run("scratch") == source.metrics
    assert transfer(source, "run", data=corpus, **MICRO).results["settings"]["control"] is None


def test_the_setting_overrules_the_launchers_precision(micro, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert micro(mixed_precision="no").results["environment"]["mixed_precision"] == "no"
