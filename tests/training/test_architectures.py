"""Tests pretraining of `transformers` architectures, and NILM's pretraining corpora."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest

from tests.data.test_corpus import LINES, parquet, texts, written
from tests.helpers import MICRO, assert_same_weights, history, interrupted_after, weights
from tests.stock_models import save_stock_model
from tilt_hf import TiltError, evaluate_run, pretrain, transfer
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.data.files.named import HUB_CORPORA
from tilt_hf.data.files.resolve import ReadOptions
from tilt_hf.data.files.text import TextReader
from tilt_hf.data.load import open_source
from tilt_hf.training.pretrain.setup import prepare_pretraining

SMALL = MICRO | {"vocab_size": 60, "validation_sentences": 21, "max_length": 12, "max_steps": 6}


def architecture(kind, tmp_path):
    if kind == "elmo":
        return {"architecture": "elmo", "hidden_size": 8}
    return {"architecture": save_stock_model(kind, tmp_path / kind)}


def resolved(**settings):
    return PretrainConfig(output_dir="unused", **settings)


@pytest.mark.parametrize("kind", ["bert", "deberta", "gpt2", "elmo"])
def test_it_trains_through_the_one_loop_and_then_classifies(kind, tmp_path):
    settings = SMALL | architecture(kind, tmp_path) | {"logging_steps": 1}
    whole = pretrain(output_dir=tmp_path / "whole", **settings)
    assert whole.results["settings"]["objective"] == {"gpt2": "clm", "elmo": "bilm"}.get(
        kind, "mlm"
    )
    assert evaluate_run(whole.output_dir) == whole.metrics
    assert not any("closing" in name or "optimal" in name for name in whole.metrics)
    with interrupted_after(3):
        pretrain(output_dir=tmp_path / "parts", save_steps=3, **settings)
    parts = pretrain(output_dir=tmp_path / "parts", gradient_accumulation_steps=4, **settings)
    assert history(parts.output_dir, "loss") == pytest.approx(
        history(whole.output_dir, "loss"), 1e-4
    )
    card = (whole.output_dir / "README.md").read_text().replace("'.'", repr(str(whole.output_dir)))
    exec(card.partition("```python\n")[2].partition("```")[0], {})

    rows = [json.dumps({"text": f"a {row}", "label": row % 2}) for row in range(40)]
    data = written(tmp_path / "table.jsonl", rows)
    run = transfer(whole, tmp_path / "run", task="classify", data=data, learning_rate=1e-3, **MICRO)
    assert run.results["pretraining"] == whole.results


def test_weights_are_random_unless_they_are_kept(tmp_path):
    settings = SMALL | architecture("bert", tmp_path) | {"learning_rate": 1e-7}
    name = "encoder.layer.0.output.dense.weight"
    for keep in (False, True):
        end = weights(
            pretrain(output_dir=tmp_path / str(keep), keep_weights=keep, **settings).output_dir
        )
        assert ((end[f"bert.{name}"] - weights(tmp_path / "bert")[name]).abs().max() < 1e-5) == keep


def test_keeping_weights_keeps_the_output_layer(tmp_path):
    first = pretrain(output_dir=tmp_path / "first", **SMALL | architecture("bert", tmp_path))
    settings = SMALL | {"architecture": first.output_dir, "learning_rate": 1e-9, "seed": 1}
    second = pretrain(output_dir=tmp_path / "second", keep_weights=True, **settings)
    assert_same_weights(first.output_dir, second.output_dir, 1e-6)


def test_batches_are_what_the_models_tokenizer_makes_of_the_text(tmp_path):
    settings = resolved(
        source=written(tmp_path / "a.txt"), batch_size=9, **architecture("gpt2", tmp_path)
    )
    setup = prepare_pretraining(settings)
    source, batch = setup.data.source, setup.data.batch(1)
    expected = setup.tokenizer(texts(source, source.training(9, 18)), padding=True)
    assert batch["input_ids"].tolist() == expected["input_ids"]
    assert batch["attention_mask"].tolist() == expected["attention_mask"]


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_the_loss_is_the_stock_models_own(kind, tmp_path):
    setup = prepare_pretraining(
        resolved(max_length=12, batch_size=4, **architecture(kind, tmp_path))
    )
    model, batch = setup.build().eval(), setup.data.batch(0)
    total = setup.adapter.score_tokens(model, batch)[0].sum() / (batch["labels"] != -100).sum()
    assert total.item() == pytest.approx(model(**batch).loss.item())


def test_an_objective_that_would_leak_is_refused(tmp_path):
    with pytest.raises(TiltError, match="mlm.*clm"):
        pretrain(output_dir=tmp_path / "run", objective="clm", **architecture("bert", tmp_path))


def test_each_perturbation(tmp_path):
    path = written(tmp_path / "a.txt", [f"{line} z Y" for line in LINES])

    def sentences(perturb, start=0):
        source = open_source(resolved(source=path, perturb=perturb))
        return [text.split() for text in texts(source, source.training(start, 3000))], source.words

    plain, words = sentences(None)
    assert sentences("sort")[0] == [sorted(row, key=str.lower) for row in plain]
    mixed = sentences("shuffle")[0]
    assert list(map(sorted, mixed)) == list(map(sorted, plain))
    assert np.bincount([row.index("z") for row in mixed]).min() > 0.8 * 3000 / 8
    assert sentences("shuffle", 2990)[0] == mixed[2990:]
    for kind, weight in (
        ("zipf_salad", lambda rank: 1 / (rank + 2.7)),
        ("uniform_salad", lambda rank: 1),
    ):
        counts = Counter(word for row in sentences(kind)[0] for word in row)
        shares = np.array([weight(rank) for rank in range(1, len(words) + 1)])
        assert [counts[word] / 24_000 for word in words] == pytest.approx(
            shares / shares.sum(), abs=0.004
        )
    made_up = sentences("three_letter")[0]
    assert {len(word) for row in made_up for word in row} == {3}
    assert list(map(len, made_up)) == list(map(len, plain))


@pytest.mark.parametrize("name", HUB_CORPORA)
def test_each_named_corpus_is_streamed(name, hub):
    corpus = HUB_CORPORA[name]
    columns = {column: [f"{column[0]} {line}" for line in LINES] for column in corpus.columns}
    if corpus.file:
        files = {
            corpus.file: "\n".join(json.dumps({"text": text}) for text in columns["text"]).encode()
        }
    else:
        configs, card, files = (corpus.config or "default").split("+"), "---\nconfigs:\n", {}
        for number, config in enumerate(configs):
            card += f"- config_name: {config}\n  data_files: {config}.parquet\n"
            rows = {column: lines[number :: len(configs)] for column, lines in columns.items()}
            files[f"{config}.parquet"] = parquet(**rows)
        files["README.md"] = f"{card}---\n".encode()
    hub.put("dataset", corpus.repo, files)
    source = open_source(resolved(source=name))
    assert (source.identity["name"], source.statistics["kept"]) == (name, 80 * len(columns))
    if name == "code":  # its languages take turns, so a short run reads all of them
        text = TextReader.find(name, ReadOptions())
        first = islice(text.read(text.source.parts["all"]), 6)
        assert [row.text.split()[1:] for _, row in first] == [line.split() for line in LINES[:6]]
