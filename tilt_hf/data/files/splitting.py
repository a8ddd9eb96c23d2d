"""The one rule that holds data out of training, where the data has no held-out splits."""

from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from tilt_hf.data.files.layout import ALL_SPLITS, HELD_OUT
from tilt_hf.errors import require
from tilt_hf.reading import normalized_bytes, short_hash

SHORTEST_COPY = 50  # bytes; any two texts share shorter stretches by chance
_SHARE, _MOST_BYTES = 0.1, 4_000_000  # of each held-out split
_BATCH = 256  # texts

Hashes = NDArray[np.uint64]
SplitIndices = NDArray[np.int64]  # each row's split, as its place in `ALL_SPLITS`


def text_keys(texts: Iterable[str]) -> Hashes:
    """Return a hash of each text that its copies share."""
    return np.fromiter(map(short_hash, map(normalized_bytes, texts)), np.uint64)


def bag_hashes(texts: Iterable[str]) -> Hashes:
    """Return a hash of each text's counts of bytes, which no order of its words changes."""
    hashes, remaining = [], iter(texts)
    while batch := [_byte_counts(text) for text in islice(remaining, _BATCH)]:
        counts = np.array(batch, "<u4")
        counts[:, ord(" ")] = 0
        hashes.append(np.fromiter(map(short_hash, counts), np.uint64))
    return np.concatenate([np.zeros(0, np.uint64), *hashes])


def _byte_counts(text: str) -> NDArray[np.int64]:
    return np.bincount(np.frombuffer(normalized_bytes(text), np.uint8), minlength=256)


def hold_out_by_hash(
    keys: Hashes, bags: Hashes, sizes: Hashes, name: str, held_out: Sequence[str] = HELD_OUT
) -> SplitIndices:
    """Hold out the rows with the lowest hashes. No seed, setting or order of rows changes that.

    The hash ignores the order of words, so a corpus and its reversal hold out the same rows.

    Args:
        keys: Each row's hash from `text_keys`. Copies stay together.
        bags: Each row's hash from `bag_hashes`.
        sizes: Each row's bytes.
        name: The data's name, for an error.
        held_out: The splits to fill, in this order.
    """
    first, copy_of = _distinct(keys)
    by_bag = np.argsort(bags[first], kind="stable")
    ordered = bags[first[by_bag]]
    turns = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)  # so anagrams fall apart
    ranks = ordered + turns.astype("u8") * np.uint64(0x9E3779B97F4A7C15)
    return _first_held_out(sizes[first], by_bag[np.argsort(ranks)], name, held_out)[copy_of]


def hold_out_texts(
    texts: Sequence[str], name: str, held_out: Sequence[str] = HELD_OUT
) -> SplitIndices:
    """Apply `hold_out_by_hash` to texts that are in memory."""
    sizes = np.array([len(normalized_bytes(text)) for text in texts], np.uint64)
    return hold_out_by_hash(text_keys(texts), bag_hashes(texts), sizes, name, held_out)


def hold_out_by_position(
    keys: Hashes, files: Hashes, sizes: Hashes, name: str, held_out: Sequence[str]
) -> SplitIndices:
    """Hold out the end of each file of running text. A copy of a line joins its original."""
    first, copy_of = _distinct(keys)
    in_order = np.argsort(first)
    file_of = files[first[in_order]].astype(np.int64)
    place_in_file = np.arange(len(file_of)) - np.searchsorted(file_of, file_of)
    progress = (place_in_file + 0.5) / np.bincount(file_of)[file_of]
    order = in_order[np.argsort(-progress, kind="stable")]
    return _first_held_out(sizes[first], order, name, held_out)[copy_of]


def with_short_copies_in_place(
    places: SplitIndices, keys: Hashes, files: Hashes, sizes: Hashes
) -> SplitIndices:
    """Return the splits of running text if a few repeated words stay with the line before them."""
    is_copy = np.ones(len(keys), bool)
    for values in (keys, files):  # the first line of a file has no line before it
        is_copy[np.unique(values, return_index=True)[1]] = False
    originals = np.maximum.accumulate(np.arange(len(keys)) * ~is_copy)
    copied_bytes = np.bincount(originals, sizes * is_copy)[originals]
    return np.where(copied_bytes < SHORTEST_COPY, places[originals], places)


def sample_indices(keys: Hashes, count: int | None) -> NDArray[np.int64]:
    """Return the places of `count` rows, in order. Sorting the rows does not change the choice."""
    return np.sort(np.argsort(keys, kind="stable")[:count])


def _distinct(keys: Hashes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the first row with each key, and for every row, which of those it is a copy of."""
    _, first, copy_of = np.unique(keys, return_index=True, return_inverse=True)
    return first, copy_of


def _first_held_out(
    sizes: Hashes, order: NDArray[np.integer], name: str, held_out: Sequence[str]
) -> SplitIndices:
    require(
        len(sizes) > len(held_out),
        f"{name} has only {len(sizes)} different examples, too few to hold some out.",
    )
    places = np.zeros(len(sizes), np.int64)
    for split in held_out:
        most = np.searchsorted(sizes[order].cumsum(), _MOST_BYTES) + 1
        count = min(max(1, round(_SHARE * len(sizes))), most)
        places[order[:count]] = ALL_SPLITS.index(split)
        order = order[count:]
    return places
