"""`TransferTrainer` agrees with a stock `Trainer`, and with scores that are computed by hand."""

import copy
import math

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments

from tilt_hf import (
    DataCollatorForCausalLM,
    FrozenEncoderCallback,
    TransferTrainer,
    language_tokenizer,
    load_artlang,
    parser_vocabulary,
    read_conllu,
    transplant,
)

LANGUAGE = {"name": "zipf_nesting_dependency", "vocab_size": 20}


def arguments(folder, **more):
    usual = {
        "max_steps": 4,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 4,
        "use_cpu": True,
    }
    usual |= {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "report_to": []}
    return TrainingArguments(str(folder), **usual | more)


@pytest.fixture(scope="module")
def tokenizer():
    return language_tokenizer(**LANGUAGE)


@pytest.fixture(scope="module")
def texts():
    return load_artlang(**LANGUAGE, split="train", num_sentences=37).select_columns("text")


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    "more", [{}, {"gradient_accumulation_steps": 2}, {"label_smoothing_factor": 0.1}]
)
@pytest.mark.parametrize("kind", ["ours", "gpt2"])
def test_it_trains_as_a_stock_trainer_does(kind, more, pretrained, tokenizer, texts, tmp_path):
    body = pretrained()
    if kind == "gpt2":
        body = AutoModelForCausalLM.from_config(
            GPT2Config(vocab_size=9, n_embd=16, n_layer=1, n_head=2)
        )
    model = transplant(body, tokenizer, dropout=0.0)
    twin = copy.deepcopy(model)
    start = copy.deepcopy(model.state_dict())
    ours = TransferTrainer(
        model, arguments(tmp_path, **more), train_dataset=texts, processing_class=tokenizer
    )
    ours.train()
    stock = Trainer(
        twin,
        arguments(tmp_path, **more),
        DataCollatorForCausalLM(tokenizer),
        texts.map(lambda row: tokenizer(row["text"])),
        callbacks=[FrozenEncoderCallback()],
    )
    stock.train()
    assert losses(ours) == pytest.approx(losses(stock), rel=1e-4)
    assert ours.has_fast_loss == ("label_smoothing_factor" not in more)
    for name, parameter in model.named_parameters():
        assert parameter.equal(start[name]) != parameter.requires_grad, name
    assert texts.column_names == ["text"]


def test_its_perplexity_is_over_the_tokens_at_any_batch_size(
    pretrained, tokenizer, texts, tmp_path
):
    for batch_size in (3, 37):
        args = arguments(tmp_path, per_device_eval_batch_size=batch_size)
        trainer = TransferTrainer(pretrained(), args, processing_class=tokenizer)
        rows = [torch.tensor([tokenizer(text).input_ids]) for text in texts["text"]]
        with torch.no_grad():
            model = trainer.model.eval()
            nats = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in rows)
        expected = float(nats) / sum(ids.numel() - 1 for ids in rows)
        for dataset in (texts, texts.to_iterable_dataset(), texts.to_list()):
            scores = trainer.evaluate(dataset)
            assert scores["eval_loss"] == pytest.approx(expected, rel=1e-5)
            assert scores["eval_perplexity"] == pytest.approx(math.exp(expected), rel=1e-5)
    assert trainer.predict(texts).predictions.shape[::2] == (37, len(tokenizer))


def test_it_resumes_from_trainers_own_checkpoint(pretrained, tokenizer, texts, tmp_path):
    def trainer():
        args = arguments(tmp_path, save_strategy="steps", save_steps=2)
        return TransferTrainer(pretrained(), args, train_dataset=texts, processing_class=tokenizer)

    whole = trainer()
    resumed = trainer()
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_it_classifies_named_labels(pretrained, tokenizer, texts, tmp_path):
    rows = Dataset.from_list(
        [row | {"label": "long" if len(row["text"]) > 70 else "short"} for row in texts]
    )
    args = arguments(tmp_path, max_steps=30)
    trainer = TransferTrainer(pretrained(), args, None, rows, rows, tokenizer, task="classify")
    trainer.train()
    names = [trainer.model.config.id2label[i] for i in trainer.predict(rows).predictions.argmax(1)]
    expected = sum(name == label for name, label in zip(names, rows["label"], strict=True)) / len(
        rows
    )
    assert trainer.evaluate()["eval_accuracy"] == pytest.approx(expected)
    assert losses(trainer)[-1] < losses(trainer)[0]


def test_it_parses(pretrained, treebank, tmp_path):
    train, dev = (read_conllu(treebank / f"{name}.conllu") for name in ("train", "dev"))
    tokenizer, _ = parser_vocabulary(train)
    args = arguments(tmp_path, max_steps=30)
    trainer = TransferTrainer(
        pretrained(objective="mlm"), args, None, train, dev, tokenizer, task="parse"
    )
    before = trainer.evaluate()["eval_las"]
    trainer.train()
    assert trainer.evaluate()["eval_las"] > before + 0.2
    assert trainer.freezer.verified
