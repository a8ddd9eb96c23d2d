"""Tests that every model is scored on the same text, and never on its training text."""

import json
import math
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.data.layouts import TABLES, known_rows, write_rows
from tests.data.test_splits import source_of
from tests.helpers import MICRO, MICRO_PRETRAIN, MICRO_SHAPE
from tests.text_tools import plain_log_probabilities, save_decoder, texts, write_documents
from tilt_hf import TiltError, evaluate_run, pretrain, transfer
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.files.resolve import ReadOptions
from tilt_hf.data.labelled import LabelledText, labelled_data, labelled_splits
from tilt_hf.data.overlap import HeldOutText, as_passages, fingerprints
from tilt_hf.data.store import Purpose
from tilt_hf.synthetic.registry import get_language
from tilt_hf.tasks.prompting import Shots, exclusive_log_probabilities
from tilt_hf.training.bodies.loading import load_tokenizer
from tilt_hf.training.engine.cycle import Diverged

PACKED = MICRO | {"tokenizer": "bpe", "vocab_size": 280, "pack_length": 16}


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return save_decoder("gpt2", tmp_path_factory.mktemp("models") / "gpt2", 512)


def pair_rows():
    rows = known_rows(0, (23, 0, 0))["train"]
    return [
        {"sentence_good": row["text"], "sentence_bad": row["text"][::-1], "paradigm": "xxy"[n % 3]}
        for n, row in enumerate(rows)
    ]


CASES = {
    "pairs": (pair_rows(), {"num_examples": 6}, {"paradigm_column": "paradigm"}),
    "prompt": (known_rows(0)["train"][:14], {"shots": 2, "num_examples": 9}, {"seed": 0}),
    "lm": (known_rows(0)["train"], {"num_examples": 9}, {"pack_length": 512}),
}


@st.composite
def untidy(draw, rows, spaces=True):
    """Return the rows in another order, with stray white space and unused columns."""
    generator = random.Random(draw(st.integers(0, 99)))
    pad = ["", " ", "  "] if spaces else [""]
    rows = [
        {"uid": n, "input": "web"}
        | {k: generator.choice(pad) + v + generator.choice(pad) for k, v in row.items()}
        for n, row in enumerate(rows)
    ]
    return generator.sample(rows, len(rows))


@pytest.mark.parametrize("task", CASES)
@settings(max_examples=6)
@given(st.data())
def test_a_score_ignores_order_white_space_other_columns_and_defaults(task, decoder, data):
    """A document's white space is text, which bits per byte count."""
    rows, given, defaults = CASES[task]
    other, suffix = data.draw(untidy(rows, task != "lm")), data.draw(st.sampled_from(TABLES))
    with tempfile.TemporaryDirectory() as root:
        clean = evaluate_run(decoder, write_rows(Path(root, "a.jsonl"), rows), task=task, **given)
        path = write_rows(Path(root, f"b{suffix}"), other)
        result = evaluate_run(decoder, path, task=task, text_column="text", **given | defaults)
    assert result.pop("test_accuracy_by_paradigm", 0) == clean.pop("test_accuracy_by_paradigm", 0)
    assert result == pytest.approx(clean)


@pytest.mark.parametrize("task", ["classify", "lm"])
@settings(max_examples=2)
@given(untidy(known_rows(0, (60, 0, 0))["train"]))
def test_nor_does_a_trained_one(task, other):
    given = MICRO | MICRO_SHAPE | {"task": task, "max_steps": 3, "learning_rate": 1e-3}
    with tempfile.TemporaryDirectory() as root:
        rows = known_rows(0, (60, 0, 0))["train"]
        paths = write_rows(Path(root, "a.jsonl"), rows), write_rows(Path(root, "b.csv"), other)
        first, second = (transfer("scratch", f"{p}-run", data=p, **given).metrics for p in paths)
    assert first == second


def test_long_documents_overlap_only_if_their_text_does():
    first, other = (" ".join(f"{word} {n}." for n in range(20_000)) for word in ("Cat", "Dog"))
    seen = HeldOutText.of(as_passages([first])).fingerprints
    assert [HeldOutText.of(as_passages([text])).share_in(seen) for text in (first, other)] == [1, 0]


def test_overlap_is_a_share_of_the_bytes_in_any_layout():
    leaked = " ".join(f"This is sentence number {n} of the leaked one." for n in range(40))
    fresh = [f"Fresh text {n}. Yes." for n in range(9)]
    seen = fingerprints(as_passages([leaked.replace(". ", ".\n") + "\nYes.", "Other."]))
    share = HeldOutText.of(as_passages([leaked, *fresh])).share_in(seen)
    assert share == pytest.approx(len(leaked) / len(" ".join([leaked, *fresh])), abs=0.001)


@pytest.mark.parametrize("task", ["packed", "lm", "classify", "prompt"])
def test_a_test_set_that_is_training_text_is_refused(task, decoder, tmp_path):
    rows = known_rows(0)
    for split, split_rows in (rows | {"test": rows["train"][:9]}).items():
        write_rows(tmp_path / f"data/{split}.jsonl", split_rows)
    given = PACKED if task == "packed" else {"task": task}
    with pytest.raises(TiltError, match="100%.*test.*/data.*training split"):
        transfer(decoder, tmp_path / "run", data=tmp_path / "data", **given)
    assert not (tmp_path / "run").exists()


def test_overlap_is_against_all_that_the_models_runs_trained_on(tmp_path):
    source_rows, target_rows = known_rows(0), known_rows(1)
    source = write_rows(tmp_path / "source/train.txt", source_rows["train"]).parent
    write_rows(source / "valid.txt", source_rows["validation"])
    first = pretrain(source, tmp_path / "first", tokenization="given", **MICRO_PRETRAIN)
    for split, split_rows in (
        target_rows | {"test": [*target_rows["test"], source_rows["train"][0]]}
    ).items():
        write_rows(tmp_path / f"data/{split}.jsonl", split_rows)
    second = transfer(first, tmp_path / "second", data=tmp_path / "data", **PACKED)
    assert second.metrics["test_seen_in_training_rate"] == pytest.approx(1 / 8, abs=0.02)
    control = transfer(
        first, tmp_path / "control", data=tmp_path / "data", control="random", **PACKED
    )
    assert control.metrics["test_seen_in_training_rate"] == 0
    shutil.rmtree(first.output_dir)
    write_rows(tmp_path / "data/test.jsonl", source_rows["train"])
    with pytest.raises(TiltError, match="trained on 100%.*test"):
        transfer(second, tmp_path / "third", data=tmp_path / "data", **PACKED)


def test_every_model_gets_the_same_text_and_keeps_its_own_context(decoder, tmp_path):
    data = write_documents(tmp_path / "d.jsonl", texts(50))
    run = transfer(decoder, tmp_path / "run", data=data, **PACKED)
    with pytest.raises(TiltError, match="%.*test.*--held_out"):
        evaluate_run(run, data, task="lm")
    for kind in (AutoModelForCausalLM, AutoTokenizer):
        kind.from_pretrained(run.output_dir).save_pretrained(tmp_path / "saved")
    from_run, spelled, saved, other = (
        evaluate_run(model, data, task="lm", held_out=True, **given)
        for model, given in (
            (run, {}),
            (run, {"pack_length": 16}),
            (tmp_path / "saved", {}),
            (decoder, {}),
        )
    )
    assert from_run == spelled == pytest.approx(run.metrics)
    assert saved["test_bits_per_byte"] == from_run["test_bits_per_byte"]
    assert (saved["context_length"], other["context_length"]) == (16, 512)
    assert [other[k] for k in ("test_text_sha256", "test_bytes")] == [
        from_run["test_text_sha256"],
        from_run["test_bytes"],
    ]
    assert "test_seen_in_training_rate" not in other  # it is not known, and so not zero


def test_a_model_that_ends_its_sentences_is_scored_with_the_end(tmp_path):
    shape = MICRO_PRETRAIN | {"max_steps": 150, "batch_size": 32, "learning_rate": 1e-2}
    run = pretrain("dyck", tmp_path / "run", lengths="2-8", **shape | {"vocab_size": 4})
    rows = get_language("dyck", vocab_size=4, lengths="2-8").rows("validation", 0, 51)
    scores = evaluate_run(
        run, write_rows(tmp_path / "a.txt", [{"text": r["text"]} for r in rows]), task="lm"
    )
    assert scores["test_loss"] == pytest.approx(run.metrics["validation_loss"], rel=1e-4)
    pairs = [{"good": row["text"], "bad": row["text"].rpartition(" ")[0]} for row in rows]
    scores = evaluate_run(run, write_rows(tmp_path / "p.csv", pairs), task="pairs")
    assert scores["test_ends_scored"]
    assert scores["test_accuracy"] > 0.9


def test_a_word_level_model_scores_new_words_and_says_how_many(pretrained, tmp_path):
    path = write_documents(tmp_path / "t.jsonl", ["<1 1>", "<1 unheard 1>"])
    scores = evaluate_run(pretrained(), path, task="lm")
    model, tokenizer = (
        k.from_pretrained(pretrained().output_dir) for k in (AutoModelForCausalLM, AutoTokenizer)
    )
    rows = [[*tokenizer(text).input_ids, 3] for text in ("<1 1>", "<1 <unk> 1>")]
    nats = -sum(plain_log_probabilities(model, ids).sum() for ids in rows)
    assert scores["test_perplexity"] == pytest.approx(math.exp(nats / 7), rel=1e-5)
    assert scores["test_unknown_rate"] == 1 / 5
    assert "test_bits_per_byte" not in scores
    plain, padded = (
        evaluate_run(pretrained(), write_documents(path, [text]), task="lm")
        for text in ("<1 1>", "<s> <1 1>   </s>")
    )
    assert plain["test_loss"] == padded["test_loss"]
    assert plain.keys() - padded.keys() == {"test_bits_per_byte"}
    with pytest.raises(TiltError, match="100%.*test.*vocabulary"):
        evaluate_run(pretrained(), write_documents(tmp_path / "u.jsonl", ["a b"]), task="lm")


def test_an_answer_that_starts_with_another_can_win():
    """After the prompt comes 1 at 0.8 or 2 at 0.15. After 1 comes 0 at 0.9, and then 0 at 0.1."""
    result = exclusive_log_probabilities(
        np.log([0.8, 0.15, 0.72, 0.072]), [(1,), (2,), (1, 0), (1, 0, 0)]
    )
    assert np.exp(result) == pytest.approx([0.08, 0.15, 0.648, 0.072])


def test_shots_are_a_balanced_draw_that_never_holds_the_question():
    rows = [LabelledText(f"text {n}", "abc"[n // 10]) for n in range(30)]

    def shots(seed):
        given = TransferConfig.preview(task="prompt", data="x", shots=6, seed=seed)
        return Shots(rows, given, is_drawn=False)

    for row in rows:
        before = shots(0).before(row)
        assert sorted(shot.label for shot in before) == list("aabbcc")
        assert row not in before
    assert shots(0).before(rows[0]) != shots(1).before(rows[0])


@pytest.mark.parametrize("task", ["classify", "prompt"])
@pytest.mark.parametrize(("stray", "message"), [("?", "look like mistakes"), ("A", "one class")])
def test_a_stray_label_is_refused_or_left_out(task, stray, message, decoder, tmp_path):
    rows = known_rows(0, (60, 0, 0))["train"]
    path = write_rows(tmp_path / "t.csv", [*rows, {"text": "the cat", "label": stray}])
    with pytest.raises(TiltError, match=f"{message}.*--classes"):
        transfer(decoder, task=task, data=path, dry_run=True)
    result = transfer(decoder, task=task, data=path, classes=["a", "b"], dry_run=True)
    clean = transfer(decoder, task=task, data=write_rows(path, rows), dry_run=True)
    assert result.examples["test"] == clean.examples["test"]


def test_leaving_classes_out_moves_no_row_to_another_split(tmp_path):
    rows = [{"text": f"row {n}", "label": "abcde"[n % 5]} for n in range(300)]
    path = str(write_rows(tmp_path / "t.csv", rows))
    whole = labelled_splits(labelled_data(path, ReadOptions()), Purpose.TRAINING).examples
    some = labelled_splits(
        labelled_data(path, ReadOptions(classes=("a", "b"))), Purpose.TRAINING
    ).examples
    for split, rows in whole.items():
        assert list(some[split]) == [row for row in rows if row.label in "ab"]


def test_a_folder_is_no_benchmark_by_its_name_alone(decoder, tmp_path):
    for split in ("train", "test"):
        write_rows(tmp_path / f"anagram/{split}.csv", known_rows(0)["train"])
    with pytest.raises(TiltError, match="%.*training split"):
        transfer(decoder, task="classify", data=tmp_path / "anagram", dry_run=True)


def test_sorting_a_source_changes_nothing(tmp_path):
    rows = known_rows(0, (200, 0, 0))["train"]
    paths = write_rows(tmp_path / "a.jsonl", rows), write_rows(tmp_path / "b.jsonl", rows[::-1])
    first, other = (source_of(path, validation_sentences=5).identity["sha256"] for path in paths)
    assert first == other


def test_a_tokenizer_gives_the_ids_of_its_file(decoder, tmp_path):
    """As BabyBERTa ships: RoBERTa's config, and only a tokenizer.json, which folds case."""
    AutoConfig.for_model("roberta").save_pretrained(tmp_path)
    saved = Tokenizer.from_file(str(decoder / "tokenizer.json"))
    saved.add_special_tokens(["<s>", "</s>", "<pad>", "<unk>", "<mask>"])
    saved.normalizer = normalizers.Lowercase()
    saved.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer("The dog", add_special_tokens=False).input_ids == saved.encode("the dog").ids
    assert tokenizer.mask_token == "<mask>"


@pytest.mark.parametrize("task", ["pairs", "prompt", "classify", "lm"])
def test_text_that_a_tokenizer_drops_is_refused(task, decoder, tmp_path):
    model = shutil.copytree(decoder, tmp_path / "model")
    saved = json.loads((model / "tokenizer.json").read_text())
    saved["model"]["vocab"]["unused"] = saved["model"]["vocab"].pop("q")
    (model / "tokenizer.json").write_text(json.dumps(saved))
    path = write_rows(
        tmp_path / "t.csv", pair_rows() if task == "pairs" else known_rows(0)["train"]
    )
    with pytest.raises(TiltError, match="tokenizer.* 'q"):
        transfer(model, task="lm_score" if task == "lm" else task, data=path, dry_run=True)


@pytest.mark.parametrize("stage", ["pretrain", "transfer"])
def test_a_finite_loss_can_have_diverged(stage, corpus, tmp_path):
    given = {"learning_rate": 3, "max_steps": 20, "lr_scheduler_type": "constant"}
    given |= MICRO_SHAPE | {"output_dir": tmp_path / "run"}
    with pytest.raises(Diverged, match="validation loss"):  # noqa: PT012
        if stage == "pretrain":
            pretrain(**MICRO_PRETRAIN | given)
        transfer("scratch", data=corpus, **MICRO | given)
    assert not (tmp_path / "run/results.json").exists()


def zeroed(path):
    data = path.read_bytes()
    path.write_bytes(data[:-2000] + bytes(1000) + data[-1000:])


def test_weights_that_are_damaged_inside_are_refused(corpus, pretrained, tmp_path):
    run = shutil.copytree(pretrained().output_dir, tmp_path / "run")
    zeroed(run / "model.safetensors")
    for use in (
        lambda: evaluate_run(run),
        lambda: transfer(run, tmp_path / "next", data=corpus, **MICRO),
        lambda: pretrain(output_dir=run, encoder="transformer", **MICRO_PRETRAIN),
    ):
        with pytest.raises(TiltError, match="damaged"):
            use()
