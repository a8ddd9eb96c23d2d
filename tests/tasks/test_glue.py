"""Tests GLUE-style targets: pairs of sentences, numeric labels, and an unlabelled test split."""

import json
import random

import numpy as np
import pytest
import torch
from datasets import ClassLabel, Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from sklearn.metrics import f1_score, matthews_corrcoef
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TrainingArguments,
    pipeline,
)

from tests.data.layouts import write_rows
from tests.helpers import MICRO, MICRO_SHAPE, history, interrupted_after, loaded_task
from tests.stock_models import save_stock_model
from tests.study.tools import micro_study
from tests.text_tools import save_decoder
from tilt_hf import (
    ClassificationScores,
    RegressionScores,
    Study,
    TiltError,
    TransferTrainer,
    evaluate_run,
    transfer,
)
from tilt_hf.data.tokenizers import encode_texts

WORDS = "a b c d e f g h".split()  # noqa: SIM905
RECIPE = MICRO | MICRO_SHAPE | {"task": "classify", "learning_rate": 1e-2}
PAIRS = {"text_column": "first", "text_pair_column": "second"}


def rows(count, seed):
    """Return pairs whose label says if the second text starts with a, and score counts its a's."""
    generator = random.Random(seed)
    examples = []
    for _ in range(count):
        first, second = generator.choices(WORDS, k=6), generator.choices("ab", k=5)
        score = round(second.count("a") + generator.random() / 2, 1)
        texts = {"first": " ".join(first), "second": " ".join(second)}
        examples.append(texts | {"label": int(second[0] == "a"), "score": score})
    return examples


SPLITS = {"train": rows(200, 0), "validation": rows(40, 1), "test": rows(11, 2)}


def as_glue(folder, test):
    """`test` changes each row of the test file, or is None for no such file."""
    write_rows(folder / "train.tsv", SPLITS["train"])
    write_rows(folder / "dev.tsv", SPLITS["validation"])
    if test:
        write_rows(folder / "test.tsv", list(map(test, SPLITS["test"])))
    return folder


def without_labels(row):
    return {name: row[name] for name in ("first", "second")}


def as_dataset(**test):
    splits = SPLITS | {"test": [row | test for row in SPLITS["test"]]}
    return DatasetDict({split: Dataset.from_list(part) for split, part in splits.items()})


def predictions(run, split):
    lines = (run.output_dir / f"{split}_predictions.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1), st.booleans())
@pytest.mark.filterwarnings("ignore")
def test_f1_and_matthews_are_those_of_scikit_learn(answers, is_binary):
    ours, theirs = np.array(answers).T % (2 if is_binary else 4)
    scores = ClassificationScores(keep_in_memory=True).compute(predictions=ours, references=theirs)
    assert scores["matthews_correlation"] == pytest.approx(matthews_corrcoef(theirs, ours))
    assert scores["macro_f1"] == pytest.approx(f1_score(theirs, ours, average="macro"))
    assert scores["f1"] == pytest.approx(f1_score(theirs == 1, ours == 1))


def test_correlations_by_hand():
    scores = RegressionScores(keep_in_memory=True).compute(
        predictions=[1, 2, 9], references=[1, 3, 2]
    )
    assert (scores["spearmanr"], scores["mse"]) == pytest.approx((0.5, 50 / 3))
    flat = RegressionScores(keep_in_memory=True).compute(predictions=[1, 1], references=[1, 3])
    assert flat["spearmanr"] == flat["pearson"] == 0


def test_an_unlabelled_test_split_is_predicted_and_validation_only_scored(tmp_path):
    settings = RECIPE | PAIRS | {"max_steps": 150, "eval_steps": 75}
    run = transfer(
        "scratch", tmp_path / "run", data=as_glue(tmp_path / "a", without_labels), **settings
    )
    assert run.metrics["validation_accuracy"] > 0.9  # which only the second text can give
    assert (run.metrics["validation_examples"], run.metrics["holdout_examples"]) == (40, 20)
    assert not any(name.startswith("test_") for name in run.metrics)
    assert max(history(run.output_dir, "holdout_accuracy")) == run.metrics["holdout_accuracy"]
    assert not history(run.output_dir, "validation_accuracy")
    right = [
        p["class"] == str(row["label"])
        for p, row in zip(predictions(run, "test"), SPLITS["test"], strict=True)
    ]
    assert np.mean(right) > 0.9
    assert evaluate_run(run) == run.metrics
    assert "validation_matthews_correlation" in (run.output_dir / "README.md").read_text()


def test_every_way_to_have_no_test_labels_gives_the_same_scores(tmp_path):
    sources = [
        as_glue(tmp_path / "missing", without_labels),
        as_glue(tmp_path / "minus", lambda row: row | {"label": -1}),
        as_glue(tmp_path / "empty", lambda row: row | {"label": ""}),
        as_glue(tmp_path / "none", None),
        as_dataset(label=-1).cast_column("label", ClassLabel(names=["0", "1"])),
    ]
    settings = RECIPE | PAIRS | {"max_steps": 2}
    first, *others = (
        transfer("scratch", tmp_path / f"run{number}", data=data, **settings).metrics
        for number, data in enumerate(sources)
    )
    assert all(other == first for other in others)


def test_prompts_are_scored_on_the_split_that_has_labels(tmp_path):
    model = save_decoder("gpt2", tmp_path / "model", 128)
    scores = evaluate_run(model, as_dataset(label=-1), task="prompt", shots=1, **PAIRS)
    assert scores["validation_examples"] == 40
    assert "test_accuracy" not in scores
    with pytest.raises(TiltError, match="no labels"):
        evaluate_run(model, as_dataset(label=-1)["test"], task="prompt", **PAIRS)


def test_scores_are_regressed_and_the_run_resumes(tmp_path):
    data = as_glue(tmp_path / "data", lambda row: row | {"score": -1.0})
    settings = RECIPE | PAIRS | {"label_column": "score", "max_steps": 80, "save_steps": 40}
    run = transfer("scratch", tmp_path / "run", data=data, **settings)
    assert run.results["settings"]["task"] == "regress"
    guesses = [record["prediction"] for record in predictions(run, "validation")]
    expected = spearmanr(guesses, [row["score"] for row in SPLITS["validation"]]).statistic
    assert run.metrics["validation_spearmanr"] == pytest.approx(expected)
    assert expected > 0.8
    assert (
        evaluate_run(run) == run.metrics == transfer("scratch", run, data=data, **settings).metrics
    )

    row, classifier = (
        SPLITS["test"][0],
        pipeline("text-classification", str(run.output_dir), trust_remote_code=True),
    )
    output = classifier({"text": row["first"], "text_pair": row["second"]})
    assert output["score"] == pytest.approx(predictions(run, "test")[0]["prediction"], abs=1e-4)

    settings |= {"task": "regress", "data": as_dataset(score=-1.0)}
    with interrupted_after(40):
        transfer("scratch", tmp_path / "object", **settings)
    assert transfer("scratch", tmp_path / "object", **settings).metrics == run.metrics


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_a_stock_model_gets_a_pair_as_its_saved_tokenizer_gives_it(kind, tmp_path):
    base = save_stock_model(kind, tmp_path / "base")
    settings = MICRO | PAIRS | {"task": "regress", "label_column": "score", "max_steps": 1}
    run = transfer(base, tmp_path / "run", data=as_dataset(), learning_rate=1e-3, **settings)
    tokenizer = AutoTokenizer.from_pretrained(run.output_dir)
    assert tokenizer("a b", "c").input_ids != tokenizer("a", " b c").input_ids
    model, row = (
        AutoModelForSequenceClassification.from_pretrained(run.output_dir),
        SPLITS["test"][0],
    )
    with torch.no_grad():
        output = model(**tokenizer(row["first"], row["second"], return_tensors="pt")).logits.item()
    assert output == pytest.approx(predictions(run, "test")[0]["prediction"], abs=1e-5)
    assert evaluate_run(run, as_dataset())["test_mse"] == pytest.approx(run.metrics["test_mse"])


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
@pytest.mark.parametrize("max_length", [None, 7])
def test_the_fast_encoding_is_that_of_calling_the_tokenizer(kind, max_length, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(save_stock_model(kind, tmp_path / "base"))
    texts = [row["first"] + tokenizer.all_special_tokens[0] for row in SPLITS["test"]]
    cut = {"truncation": bool(max_length), "max_length": max_length}
    for pairs in (None, texts[::-1]):
        ids, types = encode_texts(tokenizer, texts, pairs, max_length=max_length)
        expected = tokenizer(texts, pairs, split_special_tokens=True, **cut)
        assert (ids, types) == (expected.input_ids, pairs and expected.get("token_type_ids"))


def test_f1_is_of_the_class_that_the_hub_numbers_one(hub, tmp_path):
    data = as_dataset().cast_column("label", ClassLabel(names=["not_equivalent", "equivalent"]))
    data.push_to_hub("ada/mrpc")
    for given_data in ("ada/mrpc", data):
        task = loaded_task(task="classify", data=given_data, **PAIRS)
        assert [*task.classes.values()][task.positive] == "equivalent"


@pytest.mark.parametrize(("task", "metric"), [("classify", "f1"), ("regress", "spearmanr")])
def test_the_trainer_takes_pairs_scores_and_unlabelled_rows(task, metric, pretrained, tmp_path):
    label = "label" if task == "classify" else "score"
    names = {"first": "text", "second": "text_pair", label: "labels"}
    data = as_dataset(label=-1).select_columns(list(names)).rename_columns(names)
    tokenizer = loaded_task(task="classify", data=as_dataset(), **PAIRS).tokenizer
    args = TrainingArguments(tmp_path, max_steps=2, use_cpu=True, report_to=[], save_strategy="no")
    trainer = TransferTrainer(
        pretrained(), args, None, data["train"], data["validation"], tokenizer, task=task
    )
    row = SPLITS["train"][0]
    assert trainer.train_dataset[0]["input_ids"] == tokenizer(row["first"], row["second"]).input_ids
    trainer.train()
    assert f"eval_{metric}" in trainer.evaluate()
    assert len(trainer.predict(data["test"]).predictions) == len(SPLITS["test"])


def test_a_study_reports_the_validation_split_under_its_name(corpus, tmp_path, in_process):
    as_glue(tmp_path, None)
    files = {
        "train_file": str(tmp_path / "train.tsv"),
        "validation_file": str(tmp_path / "dev.tsv"),
    }
    target = {"task": "regress", "label_column": "score", "max_steps": 2, **PAIRS, **files}
    target["sweep"] = {"learning_rate": [1e-4, 1e-2]}
    study = Study(micro_study(corpus, targets={"sts": target}, controls=False), tmp_path / "study")
    study.run(quiet=True)
    table = study.results()
    assert "test_spearmanr" not in table
    assert (
        table["is_chosen"].tolist()
        == (table["holdout_spearmanr"] == table["holdout_spearmanr"].max()).tolist()
    )
    page = study.report().read_text()
    assert f"{table[table['is_chosen']]['validation_spearmanr'].item():.3f}" in page.replace(
        "−", "-"
    )
    assert "validation spearman" in page.lower()
    assert "test spearman" not in page.lower()

    target |= {"task": "classify"}
    with pytest.raises(TiltError, match="regress"):
        Study(micro_study(corpus, targets={"sts": target}), tmp_path / "other")
