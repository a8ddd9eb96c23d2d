"""This module takes validation and test splits from data that comes without them."""

from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from tilt_hf.data.files.layout import ALL_SPLITS, HELD_OUT
from tilt_hf.errors import require
from tilt_hf.reading import normalized_bytes, short_hash

# Shared text counts as a copy from this many bytes on. Unrelated texts share shorter passages.
SHORTEST_COPY = 50
_HELD_OUT_SHARE = 0.1  # for each held-out split
_MAX_HELD_OUT_BYTES = 4_000_000  # for each held-out split
_BATCH_TEXTS = 256

Hashes = NDArray[np.uint64]
SplitIndices = NDArray[np.int64]  # each row's split, as an index into `ALL_SPLITS`


def text_keys(texts: Iterable[str]) -> Hashes:
    """Return a hash of each text. Texts that differ only in spacing or Unicode form share it."""
    return np.fromiter(map(short_hash, map(normalized_bytes, texts)), np.uint64)


def bag_hashes(texts: Iterable[str]) -> Hashes:
    """Return a hash of each text's byte counts, which does not depend on the order of its words."""
    hashes = []
    remaining = iter(texts)
    while batch := [_byte_counts(text) for text in islice(remaining, _BATCH_TEXTS)]:
        counts = np.array(batch, "<u4")
        counts[:, ord(" ")] = 0
        hashes.append(np.fromiter(map(short_hash, counts), np.uint64))
    return np.concatenate([np.zeros(0, np.uint64), *hashes])


def _byte_counts(text: str) -> NDArray[np.int64]:
    return np.bincount(np.frombuffer(normalized_bytes(text), np.uint8), minlength=256)


def hold_out_by_hash(
    keys: Hashes, bags: Hashes, sizes: Hashes, name: str, held_out: Sequence[str] = HELD_OUT
) -> SplitIndices:
    """Assign each row to a split, holding out the rows with the lowest hashes.

    The result does not depend on a seed, a setting or the order of the rows. The hash ignores the
    order of words, so a corpus and a copy with reversed sentences hold out the same rows.

    Args:
        keys: Each row's hash from `text_keys`. Rows with the same key go to the same split.
        bags: Each row's hash from `bag_hashes`.
        sizes: Each row's size in bytes.
        name: The data's name, for error messages.
        held_out: The splits to fill, in this order.

    Returns:
        Each row's split, as an index into `ALL_SPLITS`.
    """
    first, copy_of = _find_originals(keys)
    by_bag = np.argsort(bags[first], kind="stable")
    ordered = bags[first[by_bag]]
    # Anagrams share a hash. Each gets a different offset, so that they are held out separately.
    anagram_numbers = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
    ranks = ordered + anagram_numbers.astype("u8") * np.uint64(0x9E3779B97F4A7C15)
    return _hold_out_in_order(sizes[first], by_bag[np.argsort(ranks)], name, held_out)[copy_of]


def hold_out_texts(
    texts: Sequence[str], name: str, held_out: Sequence[str] = HELD_OUT
) -> SplitIndices:
    """Apply `hold_out_by_hash` to texts that are in memory."""
    sizes = np.array([len(normalized_bytes(text)) for text in texts], np.uint64)
    return hold_out_by_hash(text_keys(texts), bag_hashes(texts), sizes, name, held_out)


def hold_out_by_position(
    keys: Hashes, files: Hashes, sizes: Hashes, name: str, held_out: Sequence[str]
) -> SplitIndices:
    """Assign each line of continuous text to a split, holding out the end of each file.

    A repeated line goes to the same split as its first occurrence.
    """
    first, copy_of = _find_originals(keys)
    in_order = np.argsort(first)
    file_of = files[first[in_order]].astype(np.int64)
    position_in_file = np.arange(len(file_of)) - np.searchsorted(file_of, file_of)
    progress = (position_in_file + 0.5) / np.bincount(file_of)[file_of]
    order = in_order[np.argsort(-progress, kind="stable")]
    return _hold_out_in_order(sizes[first], order, name, held_out)[copy_of]


def with_short_copies_in_place(
    split_indices: SplitIndices, keys: Hashes, files: Hashes, sizes: Hashes
) -> SplitIndices:
    """Return each line's split, keeping short repeated lines with the text around them.

    In continuous text, a repeated line normally goes to the split of its first occurrence, so that
    it cannot leak from training to test. A short one, such as a recurring heading, goes to the
    split of the line before it instead.
    """
    is_copy = np.ones(len(keys), bool)
    for values in (keys, files):  # the first line of a file has no line before it
        is_copy[np.unique(values, return_index=True)[1]] = False
    originals = np.maximum.accumulate(np.arange(len(keys)) * ~is_copy)
    copied_bytes = np.bincount(originals, sizes * is_copy)[originals]
    return np.where(copied_bytes < SHORTEST_COPY, split_indices[originals], split_indices)


def sample_indices(keys: Hashes, count: int | None) -> NDArray[np.int64]:
    """Return the sorted indices of a sample of `count` rows, chosen by their hashes.

    The same rows are chosen whatever order they come in.
    """
    return np.sort(np.argsort(keys, kind="stable")[:count])


def _find_originals(keys: Hashes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the index of the first row with each key, and each row's index into that array."""
    _, first, copy_of = np.unique(keys, return_index=True, return_inverse=True)
    return first, copy_of


def _hold_out_in_order(
    sizes: Hashes, order: NDArray[np.integer], name: str, held_out: Sequence[str]
) -> SplitIndices:
    require(
        len(sizes) > len(held_out),
        f"{name} has only {len(sizes)} different examples, too few to hold some out for "
        "validation and testing. Give more data, or check that the right column is read.",
    )
    split_indices = np.zeros(len(sizes), np.int64)
    for split in held_out:
        max_count = np.searchsorted(sizes[order].cumsum(), _MAX_HELD_OUT_BYTES) + 1
        count = min(max(1, round(_HELD_OUT_SHARE * len(sizes))), max_count)
        split_indices[order[:count]] = ALL_SPLITS.index(split)
        order = order[count:]
    return split_indices
