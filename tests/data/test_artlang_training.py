"""A language's rows reach a stock collator with the tokens that `pretrain` trains on."""

import json
import pickle

import pytest
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

from tests.helpers import ROOT
from tilt_hf import DataCollatorForArtlang, TiltError, language_tokenizer
from tilt_hf.data.batches import causal_batch, labelled_batch
from tilt_hf.data.tokenizers import (
    elmo_tokenizer,
    read_tokenizer,
    symbol_tokenizer,
    symbol_vocabulary,
    word_tokenizer,
)
from tilt_hf.synthetic.registry import get_language

NAME, SETTINGS = "zipf_nesting_dependency", {"vocab_size": 100}


def rows_of(name, tokenizer, tokenized):
    """The columns that `Trainer` keeps, before or after a `map` of the tokenizer."""
    rows = get_language(name, **SETTINGS).rows("train", 0, 6)
    columns = [{key: row[key] for key in row.keys() & {"input_ids", "labels"}} for row in rows]
    if not tokenized:
        return columns
    return [
        row_columns | dict(tokenizer(row["text"]))
        for row_columns, row in zip(columns, rows, strict=True)
    ]


@pytest.mark.parametrize("tokenized", [False, True])
@pytest.mark.parametrize("stock", [False, True])
def test_a_collator_gives_the_tokens_and_targets_of_pretraining(tokenized, stock):
    tokenizer = pickle.loads(pickle.dumps(language_tokenizer(NAME, **SETTINGS)))
    collator = DataCollatorForArtlang(tokenizer)
    if stock:
        collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    batch = collator(rows_of(NAME, tokenizer, tokenized))
    expected = causal_batch(get_language(NAME, **SETTINGS).sentences("train", 0, 6).ids)
    assert batch["input_ids"].equal(expected["input_ids"])
    assert batch["attention_mask"].equal(expected["attention_mask"])
    assert batch["labels"][:, 1:].equal(expected["labels"][:, 1:])


@pytest.mark.parametrize("tokenized", [False, True])
def test_chosen_targets_are_kept_or_the_stock_collator_is_refused(tokenized):
    tokenizer = language_tokenizer("previous_word", **SETTINGS)
    rows = rows_of("previous_word", tokenizer, tokenized)
    sentences = get_language("previous_word", **SETTINGS).sentences("train", 0, 6)
    expected = labelled_batch(sentences.ids, sentences.targets)
    batch = DataCollatorForArtlang(tokenizer)(rows)
    assert all(batch[name].equal(expected[name]) for name in expected)
    with pytest.raises(TiltError, match="DataCollatorForArtlang"):
        DataCollatorForLanguageModeling(tokenizer, mlm=False)(rows)


def test_rows_of_a_larger_vocabulary_are_refused():
    collator = DataCollatorForArtlang(language_tokenizer(NAME, vocab_size=10))
    with pytest.raises(TiltError, match="15 tokens"):
        collator(rows_of(NAME, None, tokenized=False))


@pytest.mark.parametrize("add_eos", [False, True])
def test_the_tokenizer_saves_as_a_stock_one(add_eos, tmp_path):
    tokenizer = language_tokenizer(NAME, add_eos=add_eos, **SETTINGS)
    tokenizer.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert saved["tokenizer_class"] == type(word_tokenizer([])).__name__
    expected = [2, 7, 8, 3] if add_eos else [2, 7, 8]
    for candidate in (tokenizer, AutoTokenizer.from_pretrained(tmp_path)):
        assert (len(candidate), candidate("<1 1>").input_ids) == (105, expected)


@pytest.mark.parametrize("add_eos", [False, True])
def test_an_end_token_that_touches_the_last_word_is_one_end_token(add_eos):
    tokenizer = language_tokenizer(NAME, add_eos=add_eos, **SETTINGS)
    assert tokenizer("<1 1></s>").input_ids == [2, 7, 8, 3]


def released_tokenizer(name):
    return lambda: read_tokenizer(ROOT / "tests/released/v1" / name)


@pytest.mark.parametrize(
    "build",
    [
        lambda: word_tokenizer(list("abc")),
        lambda: word_tokenizer(list("abc"), add_eos=True),
        lambda: symbol_tokenizer(symbol_vocabulary(["a b c"] * 2, None)),
        elmo_tokenizer,
        *map(released_tokenizer, ["transformer", "classify", "elmo"]),
    ],
)
def test_each_text_of_a_pair_has_its_special_tokens(build, tmp_path):
    build().save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    first, second = tokenizer(["a b", "c"]).input_ids
    assert tokenizer("a b", "c").input_ids == first + second
    assert tokenizer("a b", "c").input_ids != tokenizer("a", "b c").input_ids
