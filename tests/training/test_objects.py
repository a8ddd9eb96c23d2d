"""Datasets, models, configs and tokenizers give the same results as objects and as files."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
from datasets import ClassLabel, Dataset, DatasetDict, IterableDataset, IterableDatasetDict
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import tilt_hf
from tests.helpers import MICRO, MICRO_PRETRAIN, MICRO_SHAPE, assert_same_weights, loaded_task
from tests.stock_models import save_stock_model
from tests.study.tools import micro_study
from tilt_hf import TiltConfig, TiltError, evaluate_run, load_artlang, pretrain, transfer

FEW = MICRO | {"max_steps": 3}
SOURCE = FEW | MICRO_SHAPE | {"validation_sentences": 10}
PACKED = {"tokenizer": "bpe", "vocab_size": 260, "pack_length": 16}
WORDS = ["the", "a", "cat", "dog", "owl", "sees", "likes", "big", "small", "and"]


def labelled_rows(count, seed):
    generator = random.Random(seed)
    texts = [" ".join(generator.choices(WORDS, k=generator.randint(6, 12))) for _ in range(count)]
    return Dataset.from_dict({"text": texts, "label": [int("cat" in text) for text in texts]})


@pytest.fixture
def splits():
    sizes = {"train": 60, "validation": 12, "test": 14}
    return DatasetDict({split: labelled_rows(size, size) for split, size in sizes.items()})


def saved(dataset, folder):
    """Save a dataset as JSON Lines, in one file or in one file per split, and return the path."""
    if isinstance(dataset, Dataset):
        dataset.to_json(folder / "rows.jsonl")
        return folder / "rows.jsonl"
    for split, rows in dataset.items():
        rows.to_json(folder / f"splits/{split}.jsonl")
    return folder / "splits"


def streamed(dataset):
    if isinstance(dataset, Dataset):
        return dataset.to_iterable_dataset()
    return IterableDatasetDict({split: streamed(rows) for split, rows in dataset.items()})


@pytest.mark.parametrize("is_split", [True, False])
@pytest.mark.parametrize("task", [{}, PACKED, {"task": "classify", "learning_rate": 1e-3}])
def test_a_dataset_scores_as_its_file_does(task, is_split, splits, pretrained, tmp_path):
    dataset = splits if is_split else splits["train"]
    dataset.save_to_disk(tmp_path / "arrow")
    forms = [saved(dataset, tmp_path), dataset.with_format("torch"), streamed(dataset)]
    runs = [
        transfer(pretrained(), tmp_path / str(index), data=data, **FEW | task)
        for index, data in enumerate([*forms, tmp_path / "arrow"])
    ]
    assert all(run.metrics == runs[0].metrics for run in runs)
    assert evaluate_run(runs[1], dataset)["test_text_sha256"] == runs[0].metrics["test_text_sha256"]


@pytest.mark.parametrize("columns", [["text"], ["input_ids"], ["text", "input_ids", "partner"]])
def test_a_source_pretrains_as_its_file_does(columns, tmp_path):
    rows = load_artlang("zipf_nesting_dependency", "train", vocab_size=20, num_sentences=80)
    rows = rows.select_columns(columns)
    for name, source in {
        "file": saved(rows, tmp_path),
        "object": rows,
        "stream": streamed(rows),
    }.items():
        run = pretrain(source, tmp_path / name, **SOURCE)
        assert_same_weights(tmp_path / name, tmp_path / "file")
    assert evaluate_run(run, rows)["validation_loss"] == pytest.approx(
        run.metrics["validation_loss"]
    )
    assert evaluate_run(tmp_path / "file") == evaluate_run(run, rows)


@pytest.mark.parametrize("name", ["zipf_nesting_dependency", "previous_word"])
def test_a_languages_dataset_keeps_its_ids_and_its_targets(name, tmp_path):
    dataset = load_artlang(name, vocab_size=20, num_sentences=40, num_held_out=10)
    from_rows = pretrain(
        dataset, tmp_path / "rows", **SOURCE | {"max_steps": 1, "learning_rate": 1e-9}
    )
    by_name = pretrain(
        name, tmp_path / "name", **SOURCE | {"max_steps": 1, "learning_rate": 1e-9}, vocab_size=20
    )
    scores = ["validation_loss", "validation_tokens"]
    scores.append(
        "validation_accuracy"
        if "labels" in dataset["train"].features
        else "validation_closing_accuracy"
    )
    assert [from_rows.metrics[key] for key in scores] == pytest.approx(
        [by_name.metrics[key] for key in scores], rel=1e-5
    )
    row = dataset["train"][0]
    tokenizer = AutoTokenizer.from_pretrained(from_rows.output_dir)
    assert tokenizer(row["text"], add_special_tokens=False).input_ids == row["input_ids"]


def test_a_causal_run_saves_a_languages_tokenizer_for_prompts(tmp_path):
    rows = load_artlang("zipf", vocab_size=20, num_sentences=50, num_held_out=10)
    tokenizer = tilt_hf.language_tokenizer("zipf", vocab_size=20)
    source = pretrain(rows, tmp_path / "a", tokenizer=tokenizer, **MICRO | MICRO_SHAPE)
    target = transfer(source, tmp_path / "b", data=rows, tokenizer=tokenizer, **MICRO)
    for run in (source, target):
        saved = AutoTokenizer.from_pretrained(run.output_dir)
        assert saved("1 2").input_ids == tokenizer("1 2").input_ids[:-1]
    assert evaluate_run(target, rows) == pytest.approx(target.metrics)


def test_ids_that_would_be_special_tokens_are_refused_with_a_way_out(tmp_path):
    generator = random.Random(0)
    rows = Dataset.from_dict({"input_ids": [generator.choices(range(9), k=8) for _ in range(60)]})
    with pytest.raises(TiltError, match="text_column input_ids"):
        pretrain(rows, tmp_path / "run", **SOURCE)
    run = pretrain(rows, tmp_path / "run", text_column="input_ids", **SOURCE)
    assert len(AutoTokenizer.from_pretrained(run.output_dir)) == 5 + 9


def test_tokenized_rows_train_as_their_text_does(splits, pretrained, tmp_path):
    tokenizer = loaded_task(data=splits, **PACKED).tokenizer
    ids = splits.map(lambda row: tokenizer(row["text"]), remove_columns=["text", "label"])
    settings = FEW | {"tokenizer": tokenizer, "pack_length": 16}
    from_text = transfer(pretrained(), tmp_path / "text", data=splits, **settings)
    from_ids = transfer(pretrained(), tmp_path / "ids", data=ids, **settings)
    assert from_ids.metrics == from_text.metrics

    by_letter = splits.map(
        lambda row: {"input_ids": [tokenizer(letter).input_ids[0] for letter in row["text"]]},
        remove_columns=["text", "label"],
    )
    task = loaded_task(data=by_letter, tokenizer=tokenizer, pack_length=16)
    assert task.ids["test"].tolist()[0][1:] == by_letter["test"][0]["input_ids"]
    assert pretrain(ids, tmp_path / "source", tokenizer=tokenizer, **SOURCE).metrics[
        "validation_tokens"
    ] == sum(len(row) + 1 for row in ids["validation"]["input_ids"][:10])


def test_padded_rows_with_class_labels_keep_the_datasets_ids(splits, tmp_path):
    folder = save_stock_model("bert", tmp_path / "bert")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    names = ["without", "cat"]
    named = splits.cast_column("label", ClassLabel(names=names))
    padded = named.map(
        lambda row: tokenizer(row["text"], padding="max_length", max_length=80),
        remove_columns="text",
    )
    from_ids, from_text = (
        loaded_task(model=folder, task="classify", data=d) for d in (padded, named)
    )
    assert from_ids.head_config()["id2label"] == dict(enumerate(names))
    assert (from_ids.ids["test"].tolist(), from_ids.labels["test"].tolist()) == (
        from_text.ids["test"].tolist(),
        list(splits["test"]["label"]),
    )


def test_trees_and_pairs_come_from_datasets(treebank, pretrained, tmp_path):
    files = {"train": "train", "validation": "dev", "test": "test"}
    trees = {
        split: tilt_hf.read_conllu(treebank / f"{name}.conllu") for split, name in files.items()
    }
    task = loaded_task(task="parse", data=trees)
    assert [tree.heads for tree in task.trees["test"]] == list(trees["test"]["heads"])
    assert [tree.punctuation for tree in task.trees["test"]] == list(trees["test"]["punctuation"])

    pairs = Dataset.from_dict({"good": ["<1 1>", "<2 <1 1> 2>"], "bad": ["1> <1", "<2 <1 2> 1>"]})
    model = AutoModelForCausalLM.from_pretrained(pretrained().output_dir)
    by_object = evaluate_run(model, pairs, task="pairs")
    by_path = evaluate_run(pretrained(), saved(pairs, tmp_path), task="pairs")
    assert by_object["test_accuracy"] == by_path["test_accuracy"]


def test_a_model_transfers_as_its_folder_does_and_is_not_changed(splits, pretrained, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(pretrained().output_dir).train()
    tokenizer = loaded_task(data=splits, **PACKED).tokenizer
    before = copy.deepcopy((model.state_dict(), model.config.to_dict(), splits["train"].format))
    settings = FEW | {
        "data": splits,
        "tokenizer": tokenizer,
        "pack_length": 16,
        "control": "shuffled",
    }
    by_object = transfer(model, tmp_path / "object", **settings)
    by_path = transfer(pretrained(), tmp_path / "path", **settings)
    assert by_object.metrics == by_path.metrics
    assert by_object.results["pretraining"] == by_path.results["pretraining"] is not None
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    assert (model.config.to_dict(), splits["train"].format) == before[1:]
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert tokenizer.pad_token is None


def test_a_model_object_is_not_scored_on_what_its_run_trained_on(splits, tmp_path):
    run = pretrain(splits, tmp_path / "run", **SOURCE)
    model = AutoModelForCausalLM.from_pretrained(run.output_dir)
    with pytest.raises(TiltError, match="was trained on"):
        evaluate_run(model, splits["train"], task="lm")


def test_a_config_is_an_architecture_with_random_weights(splits, pretrained, tmp_path):
    config = TiltConfig(**MICRO_SHAPE, num_hidden_layers=2)
    settings = {k: v for k, v in MICRO_PRETRAIN.items() if k not in MICRO_SHAPE}
    pretrain(output_dir=tmp_path / "ours", architecture=config, **settings)
    assert_same_weights(tmp_path / "ours", pretrained().output_dir)
    assert config.vocab_size == TiltConfig().vocab_size

    from_config = transfer(config, tmp_path / "config", data=splits, **FEW)
    from_name = transfer("scratch", tmp_path / "name", data=splits, **FEW | MICRO_SHAPE)
    assert from_config.metrics == from_name.metrics


def test_a_models_weights_are_kept_only_on_request(tmp_path):
    config = GPT2Config(
        vocab_size=25, n_embd=16, n_layer=1, n_head=2, bos_token_id=2, eos_token_id=3
    )
    model = AutoModelForCausalLM.from_config(config)
    settings = FEW | {"vocab_size": 20, "validation_sentences": 5, "learning_rate": 1e-9}
    for keep_weights in (True, False):
        run = pretrain(
            "zipf",
            tmp_path / str(keep_weights),
            architecture=model,
            keep_weights=keep_weights,
            **settings,
        )
        trained = AutoModelForCausalLM.from_pretrained(run.output_dir)
        assert (
            torch.allclose(trained.lm_head.weight, model.lm_head.weight, atol=1e-6) == keep_weights
        )


def test_other_content_is_never_answered_from_an_old_folder(splits, pretrained, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(pretrained().output_dir)
    first = transfer(model, tmp_path / "run", data=splits, **FEW)
    assert (
        transfer(copy.deepcopy(model), tmp_path / "run", data=copy.deepcopy(splits), **FEW) == first
    )

    edited = DatasetDict(splits | {"train": splits["train"].select(range(1, 60))})
    edited["train"]._fingerprint = splits["train"]._fingerprint
    with pytest.raises(TiltError, match=r"data\.sha256\.train"):
        transfer(model, tmp_path / "run", data=edited, **FEW)
    with torch.no_grad():
        model.tilt.encoder.final_norm.bias += 1
    with pytest.raises(TiltError, match=r"model\.sha256"):
        transfer(model, tmp_path / "run", data=splits, **FEW)
    with pytest.raises(TiltError, match="<DatasetDict>"):
        evaluate_run(first)


def test_what_cannot_be_had_again_is_refused_before_training(splits, corpus, pretrained, tmp_path):
    passes = itertools.count()

    def changing():
        yield from labelled_rows(60, next(passes))

    with pytest.raises(TiltError, match="other rows on each pass"):
        transfer(
            pretrained(), tmp_path / "run", data=IterableDataset.from_generator(changing), **FEW
        )
    with pytest.raises(TiltError, match="save_to_disk"):
        tilt_hf.Study(micro_study(corpus, targets={"text": {"data": splits}}), tmp_path / "study")
    with pytest.raises(TiltError, match="from_list"):
        transfer(pretrained(), tmp_path / "run", data=["a b", "c d"], **FEW)
    assert not list(tmp_path.iterdir())

    splits.save_to_disk(tmp_path / "saved")
    study = micro_study(corpus, targets={"text": str(tmp_path / "saved")})
    assert "60 sentences" in tilt_hf.Study(study, tmp_path / "study").splits()[0]


def test_an_endless_stream_is_read_as_far_as_the_run_needs(monkeypatch, tmp_path):
    def endless():
        for seed in itertools.count():
            yield from labelled_rows(50, seed)

    monkeypatch.setattr("tilt_hf.data.load.MAX_STREAMED_ROWS", 200)
    run = pretrain(IterableDataset.from_generator(endless), tmp_path / "run", **SOURCE)
    assert run.results["corpus"]["training_sentences"] == 160


def small_gpt2():
    return GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=8, n_layer=2, n_head=1))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda body: body.h.pop(1), r"h\.1"),
        (lambda body: setattr(body.h[0].mlp, "act", torch.nn.Tanh()), "Tanh"),
    ],
)
def test_a_model_that_its_config_no_longer_describes_is_refused(change, named, splits, tmp_path):
    model = small_gpt2()
    change(model.transformer)
    for call in (
        lambda: transfer(model, tmp_path, data=splits, **FEW),
        lambda: pretrain("zipf", tmp_path, architecture=model, **FEW),
        lambda: tilt_hf.transplant(model, vocab_size=9),
    ):
        with pytest.raises(TiltError, match=named):
            call()


def test_a_models_buffers_are_part_of_the_identity(splits, tmp_path):
    model = small_gpt2()
    model.transformer.register_buffer("balance", torch.zeros(2))
    transfer(model, tmp_path, data=splits, **FEW)
    model.transformer.balance += 1
    with pytest.raises(TiltError, match="checkpoint_sha256"):
        transfer(model, tmp_path, data=splits, **FEW)


def test_a_run_leaves_the_callers_generators_and_gradient_mode_alone(splits, tmp_path):
    def states():
        of_numpy = np.random.get_state()[1].tolist()  # noqa: NPY002
        return torch.get_rng_state().tolist(), of_numpy, random.getstate(), torch.is_grad_enabled()

    model = small_gpt2()
    with torch.no_grad():
        before = states()
        pretrain("zipf", tmp_path / "source", vocab_size=20, **SOURCE)
        transfer(model, tmp_path / "target", data=splits, **FEW)
        assert states() == before
