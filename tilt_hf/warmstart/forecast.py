"""What a warm start would gain on a text, from how much the text repeats itself within a row."""

from types import SimpleNamespace

import numpy as np

from tilt_hf.config.transfer import BPE
from tilt_hf.data.documents.reading import Text
from tilt_hf.data.documents.store import Documents
from tilt_hf.data.documents.subwords import plain_ids, tokenized, trained_bpe
from tilt_hf.data.files.resolve import ReadOptions
from tilt_hf.errors import require
from tilt_hf.storage import Json
from tilt_hf.tasks.count_cache import Floats, cache_probabilities, fitted_weights, mixed
from tilt_hf.tokens import Ints
from tilt_hf.warmstart.budget import ENOUGH_STEPS, MOST_EPOCHS, ROWS, STAND_IN_TOKENS
from tilt_hf.warmstart.trial import PACK_LENGTH, decoder_and_tokenizer

# `python results/warm_start/render.py` fits these, and a test holds them to it. In nats a token.
SLOPE, INTERCEPT, ERROR = 0.72, -0.02, 0.12
MEASURED_RANGE = (0.076, 1.039)  # of the repetition
_TRAINING_BYTES, _TRAINING_TOKENS = 8_000_000, 2_000_000
_SCORED_ROWS, _FEWEST_ROWS = 400, 8
_DISCOUNT = 0.75


def forecast(architecture: str, data: str, *, tokenizer: str | None = None, **reading: str) -> Json:
    """It trains no model. `reading` is `text_column`, `encoding` and `sample_by`."""
    _, theirs = decoder_and_tokenizer(architecture, tokenizer)
    documents = Documents(Text.find(data, ReadOptions.of(SimpleNamespace(**reading)))).packed()
    measured, texts = repetition(documents)
    fewest = ENOUGH_STEPS * ROWS * PACK_LENGTH // MOST_EPOCHS
    require(
        measured["training_tokens"] >= fewest,
        f"{data} has {measured['training_tokens']:,} training tokens. A warm start has been "
        f"measured only on {fewest:,} or more, so there is no forecast.",
    )
    ratio = 1.0  # the same nats in fewer tokens
    if theirs != BPE:
        ratio = len(texts) * PACK_LENGTH / sum(map(len, plain_ids(theirs, texts)))
    low, high = MEASURED_RANGE
    return {
        "expected_gain": round(ratio * (SLOPE * measured["repetition"] + INTERCEPT), 3),
        "error": round(ratio * ERROR, 3),
        "unit": "nats a token",
        "repetition": round(measured["repetition"], 3),
        "is_within_measured_range": low <= round(measured["repetition"], 3) <= high,
        "holds_for": "a model of 2 x 128 after about 1,000 steps of 8 rows of 256, under Muon",
    }


def repetition(documents: Documents) -> tuple[Json, list[str]]:
    """How far a validation row's own phrases lower a bigram model's loss, beyond its own words.

    Counts of single words help on any text with a topic, and scratch learns that too. The rows
    come back as well, as text.
    """
    sizes = documents.rows["train"]["bytes"].cumsum()
    documents = documents.first("train", 1 + int(np.searchsorted(sizes, _TRAINING_BYTES)))
    bpe = trained_bpe(documents, STAND_IN_TOKENS)
    train = tokenized(documents, "train", bpe, _TRAINING_TOKENS).values[:_TRAINING_TOKENS]
    held_out = tokenized(documents, "validation", bpe, _TRAINING_TOKENS).values
    rows = held_out[: len(held_out) // PACK_LENGTH * PACK_LENGTH].reshape(-1, PACK_LENGTH)
    require(
        len(rows) >= _FEWEST_ROWS,
        f"A forecast needs {_FEWEST_ROWS * PACK_LENGTH:,} validation tokens, and this text has "
        f"{len(held_out):,}.",
    )
    rows = rows[:: -(-len(rows) // _SCORED_ROWS)]
    plain = bigram_scores(train, rows, len(bpe)).ravel()
    cache = np.concatenate([cache_probabilities(row) for row in rows.tolist()])
    words = np.where(np.arange(cache.shape[1]) == 0, cache, np.nan)
    full, flat = (mixed(plain, own, fitted_weights(plain, own)) for own in (cache, words))
    gain = (full - flat).mean()
    texts = bpe.batch_decode(rows.tolist(), skip_special_tokens=True)
    return {"repetition": float(gain), "training_tokens": len(train)}, texts


def bigram_scores(train: Ints, rows: Ints, size: int) -> Floats:
    """The log-probabilities of each row's tokens after its first, by interpolated Kneser-Ney."""
    pairs = train[:-1].astype(np.int64) * size + train[1:]
    counts = np.bincount(pairs, minlength=size * size).reshape(size, size)
    seen = counts > 0
    continuations = (seen.sum(0) + 1) / (seen.sum() + size)
    before, after = rows[:, :-1], rows[:, 1:]
    totals, kinds = counts.sum(1)[before], seen.sum(1)[before]
    own = (counts[before, after] - _DISCOUNT).clip(0) + _DISCOUNT * kinds * continuations[after]
    return np.log(np.where(totals > 0, own / totals.clip(1), continuations[after]))
