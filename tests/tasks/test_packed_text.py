import json
import math
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from tests.helpers import (
    MICRO,
    MICRO_SHAPE,
    cli,
    probed,
    results,
)
from tests.stock_models import save_stock_model
from tests.study.tools import micro_study
from tests.text_tools import (
    documents_of,
    plain_log_probabilities,
    save_decoder,
    texts,
    write_documents,
)
from tilt_hf import Study, TiltError, evaluate_run, transfer, transplant
from tilt_hf.adapters import adapter_for
from tilt_hf.data.text.subwords import tokenize_documents
from tilt_hf.tasks.likelihood import rolling_windows

PACKED = MICRO | {"tokenizer": "bpe", "vocab_size": 280, "pack_length": 16}


@pytest.fixture
def data(tmp_path):
    return write_documents(tmp_path / "documents.jsonl", texts(50))


@given(st.integers(2, 60), st.integers(1, 20))
def test_windows_score_each_token_once_with_all_the_context_that_fits(length, context):
    windows = list(rolling_windows(np.arange(length), context))
    assert [token for ids, first in windows for token in ids[first:]] == list(range(1, length))
    assert {len(ids) - 1 for ids, _ in windows} == {min(context, length - 1)}


@pytest.mark.parametrize("kind", ["ours", "gpt2", "gemma2"])
def test_bits_per_byte_are_the_plain_ones(kind, data, tmp_path):
    model = "scratch" if kind == "ours" else save_decoder(kind, tmp_path / "model")
    run = transfer(
        model, tmp_path / "run", data=data, **PACKED | (MICRO_SHAPE if kind == "ours" else {})
    )
    loaded, tokenizer = (
        auto.from_pretrained(run.output_dir) for auto in (AutoModelForCausalLM, AutoTokenizer)
    )
    held_out = [passage.text for passage in documents_of(data).rows["test"]]
    rows = [[0, *tokenizer(text).input_ids] for text in held_out]
    nats = -sum(
        plain_log_probabilities(loaded, ids)[first - 1 :].sum()
        for row in rows
        for ids, first in rolling_windows(np.array(row), 16)
    )
    assert run.metrics["test_bits_per_byte"] == pytest.approx(
        nats / math.log(2) / len("".join(held_out).encode())
    )
    assert run.metrics["test_tokens"] == sum(map(len, rows)) - len(rows)
    assert (
        evaluate_run(run)
        == evaluate_run(run, shutil.copy(data, tmp_path / "moved.jsonl"))
        == pytest.approx(run.metrics)
    )


@pytest.mark.parametrize(
    ("kind", "is_plain"), [("gpt2", True), ("gpt_neox", True), ("gemma2", False)]
)
def test_the_chunked_loss_is_used_only_where_it_is_the_models_own(kind, is_plain, tmp_path):
    folder = save_decoder(kind, tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(folder)
    adapter = probed(adapter_for(model.config), 16)
    assert adapter.capabilities.has_plain_head == is_plain
    ids = torch.randint(1, 200, (3, 9))
    batch = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "labels": ids.masked_fill(ids % 3 == 0, -100),
    }
    count = int((batch["labels"][:, 1:] >= 0).sum())
    losses = (
        adapter.lm_loss(model, model, adapter.lm_inputs(model, batch), count),
        model(**batch).loss,
    )
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, list(model.parameters())) for loss in losses)
    )


@pytest.mark.parametrize("kind", ["llama", "gemma2", "bert"])
def test_rows_of_unlike_lengths_run_in_groups_with_the_same_gradients(kind, tmp_path):
    is_masked = kind == "bert"
    folder = (save_stock_model if is_masked else save_decoder)(kind, tmp_path / "model")
    adapter = adapter_for(AutoConfig.from_pretrained(folder))
    adapter = probed(adapter, 16)
    model, shapes = adapter.build_lm().eval(), []
    mask = (torch.arange(30) < torch.tensor([3, 4, 30, 5] * 10)[:, None]).long()
    ids = torch.randint(5, 40, mask.shape) * mask
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(ids % 3 > 0, -100)}
    count = int((batch["labels"][:, 1 - is_masked :] >= 0).sum())
    embeddings = model.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape)):
        loss = adapter.lm_loss(model, model, adapter.lm_inputs(model, batch), count)
    assert sum(shape.numel() for shape in shapes) < mask.numel() * 0.6
    losses = loss, model(**batch).loss
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, list(model.parameters())) for loss in losses)
    )


def test_splits_are_by_document_and_the_bpe_never_sees_held_out_text(tmp_path):
    documents = documents_of(write_documents(tmp_path / "twice.jsonl", texts(30) * 2))
    parts = [{passage.text for passage in documents.rows[split]} for split in documents.rows]
    assert [len(part) for part in parts] == [24, 3, 3]
    assert set().union(*parts) == set(texts(30))
    (tmp_path / "splits").mkdir()
    for name, rows in (("train", texts(30)), ("valid", ["zzzz " * 99]), ("test", ["zzzz " * 98])):
        write_documents(tmp_path / f"splits/{name}.jsonl", rows)
    run = transfer("scratch", tmp_path / "run", data=tmp_path / "splits", **PACKED, **MICRO_SHAPE)
    assert "zz" not in AutoTokenizer.from_pretrained(run.output_dir).get_vocab()


def test_each_file_of_a_folder_is_a_document(tmp_path):
    for number, text in enumerate(texts(12)):
        (tmp_path / "code/test").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"code/{'test/' * (number % 2)}m{number}.py").write_text(
            f"{text}\n\n  pass\n", "utf-8"
        )
    (tmp_path / "code/requirements-dev.txt").write_text("pytest")
    assert documents_of(tmp_path / "code").identity["examples"] == {
        "train": 11,
        "validation": 1,
        "test": 1,
    }


def test_memory_is_flat(tmp_path):
    tokenizer, peaks = AutoTokenizer.from_pretrained(save_decoder("gpt2", tmp_path / "m")), []
    for count in (60, 300):
        path = write_documents(
            tmp_path / f"{count}.jsonl", (f"{n} " + "the cat sees " * 1500 for n in range(count))
        )
        tracemalloc.start()
        ids = tokenize_documents(documents_of(path), "train", tokenizer)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert isinstance(ids.values, np.memmap)
    assert peaks[1] < 1.5 * peaks[0]


def test_train_tokens_limits_the_distinct_text(data, tmp_path):
    settings = PACKED | MICRO_SHAPE | {"data": data}
    compute = transfer("scratch", tmp_path / "run", train_tokens=320, **settings).results["compute"]
    assert (compute["distinct_tokens"], compute["repeated_tokens"]) == (320, 12 * 8 * 16 - 320)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run")
    sizes = [
        1 + len(tokenizer(row.text).input_ids) for row in documents_of(data).packed().rows["train"]
    ]
    bytes_of = documents_of(data).packed().document_bytes("train")
    begun = 1 + sum(np.cumsum(sizes) < 320)
    seen = evaluate_run(tmp_path / "run", data, task="lm", pack_length=16)
    assert seen["test_seen_in_training_rate"] == pytest.approx(
        sum(bytes_of[:begun]) / len("".join(texts(50)).encode()), abs=0.01
    )
    with pytest.raises(TiltError, match="train_tokens.*1,000,000"):
        transfer("scratch", tmp_path / "other", train_tokens=10**6, **settings)


def test_a_model_keeps_its_embeddings_under_its_own_tokenizer(data, tmp_path):
    model = save_decoder("gpt_neox", tmp_path / "model")
    settings = MICRO | {"data": data, "tokenizer": model, "pack_length": 32, "learning_rate": 1e-9}
    run = transfer(model, tmp_path / "run", **settings)
    test = write_documents(
        tmp_path / "t.jsonl", [passage.text for passage in documents_of(data).rows["test"]]
    )
    assert run.metrics["test_loss"] == pytest.approx(
        evaluate_run(model, test, task="lm")["test_loss"]
    )
    assert str(tmp_path) not in json.dumps(run.results)


def test_a_trainers_output(data, tmp_path):
    folder = save_decoder("llama", tmp_path / "model")
    model, rows = (
        AutoModelForCausalLM.from_pretrained(folder),
        [{"input_ids": [1, 2], "labels": [1, 2]}] * 2,
    )
    Trainer(
        model, TrainingArguments(tmp_path / "out", max_steps=2, save_steps=1), train_dataset=rows
    ).train()
    with pytest.raises(TiltError, match="task.*pairs"):
        evaluate_run(tmp_path / "out")
    done = cli("evaluate", tmp_path / "out", "--task=lm", "--data", data, "--tokenizer", folder)
    assert "checkpoint-2" in done.stderr
    assert json.loads(done.stdout)["test_bytes"] == len("".join(texts(50)).encode())


def test_what_cannot_be_scored_is_refused(tmp_path, pretrained):
    path = write_documents(tmp_path / "t.jsonl", ["<1 1>", "<1 unheard 1>"])
    with pytest.raises(TiltError, match="control"):
        evaluate_run(pretrained(), path, task="lm", control="shuffled")
    with pytest.raises(TiltError, match="bidirectional"):
        evaluate_run(save_stock_model("bert", tmp_path / "bert"), path, task="lm")
    with pytest.raises(TiltError, match="lm_head"):
        evaluate_run(save_stock_model("llama", tmp_path / "bare"), path, task="lm")


def test_a_study_draws_a_curve_and_scores_the_models_that_it_trained(data, tmp_path, in_process):
    (tmp_path / "pairs.csv").write_text(
        "sentence_good,sentence_bad\nthe cat,cat the\na dog,dog a\n"
    )
    text = {
        "data": data,
        "tokenizer": "bpe",
        "vocab_size": 280,
        "pack_length": 16,
        "freeze_encoder": False,
    }
    targets = {
        "text": text | {"train_tokens": [200, 400], "sweep": {"learning_rate": [1e-6, 1e-2]}},
        "grammar": {"task": "pairs", "data": tmp_path / "pairs.csv", "of": "text"},
        "other": {
            "task": "lm",
            "data": write_documents(tmp_path / "o.jsonl", texts(3, 1)),
            "of": "text",
            "pack_length": 16,
        },
    }
    claims = {
        "c": {"all": {"better": "zipf_nesting_dependency", "than": "scratch", "target": "other"}}
    }
    study = Study(
        micro_study(".", targets=targets, controls=["scratch"], seeds=2, claims=claims),
        tmp_path / "s",
    )
    assert study.run(quiet=True) == {"done": 34, "running": 0, "failed": 0, "left": 0}
    table = study.results()
    assert set(table[table["is_chosen"]]["variant"]) == {"learning_rate=0.01"}
    row = table[(table["target"] == "other")].iloc[-1]
    trained = table[(table["target"] == "text") & (table["size"] == 400)].iloc[-1]
    assert row["test_loss"] == pytest.approx(
        evaluate_run(tmp_path / "s" / trained["run"], tmp_path / "o.jsonl")["test_loss"]
    )
    assert study.verdicts()["c"] != "not run"
    assert "by the distinct tokens of training" in study.report().read_text()
    assert evaluate_run(tmp_path / "s" / row["run"]) == pytest.approx(
        results(tmp_path / "s" / row["run"])["metrics"]
    )

    shutil.rmtree(tmp_path / "s/runs")  # a later score needs its model, and that its encoder, again
    targets["copying"] = {"task": "retrieval", "of": "text", "num_examples": 2}
    again = Study(micro_study(".", targets=targets, controls=False), tmp_path / "s")
    assert len(again._folder.pending(again._jobs)) == 5


def test_a_runs_limits_are_not_for_other_data(data, tmp_path):
    run = transfer("scratch", tmp_path / "run", data=data, num_examples=2, **PACKED, **MICRO_SHAPE)
    other = write_documents(tmp_path / "other.jsonl", texts(9, 1))
    assert evaluate_run(run, other)["test_bytes"] == len("".join(texts(9, 1)).encode())


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_shuffled_control_keeps_no_pretrained_table(kind, tmp_path):
    old = AutoModelForCausalLM.from_pretrained(save_decoder(kind, tmp_path / "m"))
    new = transplant(old, vocab_size=280, keep_embeddings=True, weights="shuffled")
    for first, other in zip(
        *((m.get_input_embeddings().weight, m.get_output_embeddings().weight) for m in (old, new)),
        strict=True,
    ):
        assert not torch.equal(first, other)
        assert torch.equal(first.flatten().sort().values, other.flatten().sort().values)


def test_a_limit_under_another_name(data, tmp_path):
    folder = save_decoder("mpt", tmp_path / "m", None)
    assert evaluate_run(folder, data, task="lm", num_examples=2)["context_length"] == 32
