import json
import random
import shutil
from collections import Counter

import pytest
import torch
import transformers
from scipy import stats

from tests.helpers import (
    MICRO,
    MICRO_PRETRAIN,
    assert_same_weights,
    history,
    interrupted_after,
    weights,
)
from tests.stock_models import KINDS, save_stock_model
from tilt_hf import TiltError, evaluate_run, pretrain, push_to_hub, transfer
from tilt_hf.cli.main import main
from tilt_hf.data.tokenizers import symbol_tokenizer, symbol_vocabulary
from tilt_hf.tasks.classification import balanced_sample
from tilt_hf.tasks.metrics import Accuracy


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Write a table whose label is "some" if the text has a 7 in it, and "None" if not."""
    generator = random.Random(0)
    folder = tmp_path_factory.mktemp("table")
    for split, size in (("train", 120), ("dev", 30), ("test", 41)):
        texts = [generator.choices("12357", k=generator.randint(3, 8)) for _ in range(size)]
        rows = [f"{' '.join(text)},{'some' if '7' in text else 'None'}\n" for text in texts]
        (folder / f"{split}.csv").write_text("text,label\n" + "".join(rows))
    return folder


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_stock_model("bert", tmp_path_factory.mktemp("bert"))


@pytest.fixture
def micro(table, bert, tmp_path):
    def train(name="run", model=bert, **settings):
        rate = {} if "learning_rates" in settings else {"learning_rate": 0.01}
        return transfer(
            model, tmp_path / name, **MICRO | {"task": "classify", "data": table} | rate | settings
        )

    return train


def predictions(run):
    lines = (run.output_dir / "test_predictions.jsonl").read_text().splitlines()
    return [json.loads(line)["prediction"] for line in lines]


@pytest.mark.parametrize("kind", [*KINDS, "transformer", "lstm"])
def test_any_model_learns_and_its_files_give_the_same_answers(
    kind, micro, pretrained, table, tmp_path
):
    model = (
        save_stock_model(kind, tmp_path / kind)
        if kind in KINDS
        else pretrained(kind, "clm" if kind == "lstm" else "mlm")
    )
    run = micro(model=model, max_steps=90, eval_steps=45)
    assert run.metrics["test_accuracy"] > 0.9
    assert evaluate_run(run.output_dir) == run.metrics
    classify = transformers.pipeline("text-classification", str(run.output_dir))
    texts = [line.split(",")[0] for line in (table / "test.csv").read_text().splitlines()[1:]]
    assert [result["label"] for result in classify(texts)] == [
        ["None", "some"][p] for p in predictions(run)
    ]


@pytest.mark.parametrize("kind", ["bert", "gpt2", "transformer"])
def test_accumulating_equals_one_batch(kind, micro, pretrained, tmp_path):
    model = save_stock_model(kind, tmp_path / kind) if kind in KINDS else pretrained()
    settings = {"model": model, "dropout": 0, "logging_steps": 1, "max_steps": 4}
    whole, four = (micro(str(n), **settings, gradient_accumulation_steps=n) for n in (1, 4))
    for name in ("loss", "grad_norm"):
        assert history(four.output_dir, name) == pytest.approx(
            history(whole.output_dir, name), 1e-3
        )


def test_the_two_papers_protocols_can_be_crossed(micro, bert):
    start = weights(bert)
    words = "embeddings.word_embeddings.weight"

    def drift(name, **settings):
        end = weights(micro(name, max_steps=2, learning_rate=1e-4, **settings).output_dir)
        parts = (words, "encoder.layer.0.output.dense.weight", "pooler.dense.weight")
        sizes = [(end[f"bert.{part}"] - start[part]).abs().max() for part in parts]
        return ["same" if size == 0 else "tuned" if size < 1e-3 else "new" for size in sizes]

    assert drift("tuned") == ["tuned", "tuned", "tuned"]
    assert drift("frozen", freeze_encoder=True) == ["tuned", "same", "tuned"]
    assert drift("tilt", freeze_encoder=True, fresh_embeddings=True) == ["new", "same", "tuned"]
    assert (
        drift("scratch", control="scratch") == drift("shuffled", control="shuffled") == ["new"] * 3
    )


def test_a_named_size_and_a_decoders_final_norm(micro, tmp_path):
    sized = micro("sized", control="scratch", model_size="tiny", max_steps=1).results["body"]
    assert [
        sized[key]
        for key in ("num_hidden_layers", "num_attention_heads", "hidden_size", "intermediate_size")
    ] == [2, 2, 128, 256]
    with pytest.raises(
        TiltError, match="num_hidden_layers|hidden_size|num_attention_heads|intermediate_size"
    ):
        micro("pretrained", model_size="tiny")
    gpt2 = save_stock_model("gpt2", tmp_path / "gpt2")
    plain, norm = (
        micro(c, gpt2, control=c, max_steps=1).results["compute"] for c in ("random", "random_norm")
    )
    assert norm["trainable_parameters"] - plain["trainable_parameters"] == 2 * 16


def test_our_embeddings_are_kept_only_if_they_can_spell_the_input(micro, pretrained, tmp_path):
    digits = pretrain("zipf", tmp_path / "digits", **MICRO_PRETRAIN)
    same_vocabulary = micro("kept", digits, max_steps=1, learning_rate=1e-5)
    name = "tilt.embeddings.weight"
    torch.testing.assert_close(
        weights(same_vocabulary.output_dir)[name],
        weights(digits.output_dir)[name],
        atol=1e-4,
        rtol=0,
    )
    assert "embeddings" not in str(same_vocabulary.results["notes"])
    assert "embeddings" in str(micro("new", pretrained(), max_steps=1).results["notes"])


def test_numbers_are_split_into_digits_but_stay_apart():
    tokenizer = symbol_tokenizer(symbol_vocabulary(["15 -8 odd", "3 odd / /"], None))
    assert tokenizer.tokenize("907 -42 / 9 0 odd new") == [
        *["9", "##0", "##7", "-", "##4", "##2", "/", "9", "0", "odd", "<unk>"]
    ]


def test_a_sample_is_balanced_and_a_prefix_of_a_larger_one():
    labels = list("a" * 500 + "b" * 60 + "c" * 60)
    large = balanced_sample(labels, 150, 0).tolist()
    assert Counter(labels[row] for row in large) == dict.fromkeys("abc", 50)
    assert (
        balanced_sample(labels, 10, 0).tolist()
        == large[:10]
        != balanced_sample(labels, 10, 1).tolist()
    )
    assert sorted(balanced_sample(labels, 620, 0)) == list(range(620))


@pytest.mark.parametrize("right", [0, 7, 20])
def test_the_interval_is_wilsons(right):
    scores = Accuracy().compute(predictions=[1] * right + [0] * (20 - right), references=[1] * 20)
    interval = stats.binomtest(right, 20).proportion_ci(method="wilson")
    assert (scores["accuracy"], scores["accuracy_low"], scores["accuracy_high"]) == pytest.approx(
        (right / 20, *interval)
    )


def test_the_rate_is_chosen_on_validation_and_that_resumes(micro, tmp_path):
    rates = [1e-9, 1e12, 0.01, 2e-9]
    settings = {"max_steps": 40, "eval_steps": 20, "save_steps": 15, "dropout": 0.1}
    chosen = micro("chosen", learning_rates=rates, **settings)
    scores = chosen.results["learning_rate"]["validation"]
    assert chosen.results["learning_rate"]["chosen"] == 0.01
    assert scores["0.01"] == chosen.metrics["validation_accuracy"] > scores["1e-09"]
    assert scores[str(1e12)] is None
    assert_same_weights(chosen.output_dir, micro("alone", **settings).output_dir)
    for _ in range(3):  # once in each trial that saves
        with interrupted_after(30):
            micro("broken", learning_rates=rates, **settings)
    assert_same_weights(
        chosen.output_dir, micro("broken", learning_rates=rates, **settings).output_dir
    )
    assert not list(tmp_path.glob("*/trial-*"))


def test_nilm_scores_its_long_test_and_warns_of_case_folding(micro, pretrained):
    settings = {"data": "isogram_hard", "train_size": 20, "max_steps": 1}
    uncased = micro("uncased", **settings)
    ours = micro("ours", pretrained(), **settings)
    assert (ours.metrics["test_examples"], ours.metrics["test_long_examples"]) == (1000, 1000)
    assert "accuracy" in str(uncased.results["notes"])
    assert "accuracy" not in str(ours.results["notes"])
    assert "isogram" not in transformers.AutoTokenizer.from_pretrained(ours.output_dir).get_vocab()


def test_a_folder_without_validation_and_a_published_classifier(micro, table, hub, tmp_path):
    (tmp_path / "data").mkdir()
    for split in ("train", "test"):
        (tmp_path / f"data/x_{split}.csv").write_text((table / f"{split}.csv").read_text())
    run = micro(data=tmp_path / "data", max_steps=2)
    sizes = run.results["data"]["examples"]
    assert (sizes["train"] + sizes["validation"], sizes["test"]) == (120, 41)
    push_to_hub(run, "ada/classifier")
    card = hub.repos["model", "ada/classifier"].files()["README.md"].decode()
    exec(card.partition("```python\n")[2].partition("```")[0], names := {})
    assert names["model"].config.id2label == {0: "None", 1: "some"}
    assert (
        evaluate_run("ada/classifier", table / "test.csv")["test_accuracy"]
        == run.metrics["test_accuracy"]
    )


def test_what_cannot_be_classified(micro, table, bert, tmp_path):
    (tmp_path / "data").mkdir()
    for path in table.iterdir():
        (tmp_path / "data" / path.name).write_text(
            path.read_text() + f"{path.stem} " + "a " * 600 + ",some\n"
        )
    with pytest.raises(TiltError, match="--max_length 512"):
        micro(data=tmp_path / "data")
    cut = micro("cut", data=tmp_path / "data", max_length=20, max_steps=1)
    assert any(note.startswith("3 ") and "max_length 20" in note for note in cut.results["notes"])
    (tmp_path / "data/test.csv").write_text("text,label\n1,other\n2,other\n")
    with pytest.raises(TiltError, match="test .*'other'"):
        micro(data=tmp_path / "data", max_length=20)
    with pytest.raises(TiltError, match="train_size.*121.*120"):
        micro(train_size=121)
    with pytest.raises(TiltError, match="probe.*bert"):
        micro(task="probe", data=None)
    with pytest.raises(TiltError, match="bert.*--objective clm"):
        micro(task="lm")


def test_a_copy_of_the_test_file_chooses_nothing(micro, table, tmp_path):
    data = shutil.copytree(table, tmp_path / "data")
    shutil.copy(data / "test.csv", data / "dev.csv")
    run = micro(data=data, max_steps=1, train_size=100)
    assert run.metrics["validation_examples"] < 20
    assert "is a copy of the test split" in str(run.results["notes"])
    assert "train_size" in str(run.results["notes"])


def test_an_export_is_read_as_its_task_is(micro, pretrained, tmp_path):
    run = micro(model=pretrained(), data="vowels_hard", train_size=50)
    main(["export", "vowels_hard", "--output_dir", str(tmp_path / "export")])
    assert evaluate_run(run.output_dir, tmp_path / "export") == run.metrics
    with pytest.raises(TiltError, match="classes of length"):
        evaluate_run(run.output_dir, "length")


def test_a_plateau_at_the_start_does_not_stop_a_run(micro):
    run = micro(learning_rate=1e-12, max_steps=400, eval_steps=50, patience=1)
    assert run.results["compute"]["steps"] == 250


def test_compute_counts_each_token_once(micro, table):
    rates = {"learning_rates": [0.01, 0.02], "batch_size": 12, "max_steps": 10}  # one epoch
    compute = micro(**rates).results["compute"]
    texts = [line.split(",")[0] for line in (table / "train.csv").read_text().splitlines()[1:]]
    assert compute["tokens"] == sum(len(text.split()) + 2 for text in texts)
    assert "seconds_at_all_rates" in compute
