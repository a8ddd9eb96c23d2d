"""Tasks that test what a model can retrieve from its context: recall and selective copying."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from tilt_hf.config.presets import SOURCE_VOCAB_SIZES
from tilt_hf.errors import checked_number, require
from tilt_hf.seeding import DRAW_RANGE, Draws, bernoulli, integers_below
from tilt_hf.synthetic.language import LanguageSettings, Span
from tilt_hf.synthetic.sequence_task import UNSCORED, SequenceTask
from tilt_hf.tokens import Ints

BLANK = "_"
# This ratio gives MQAR's published sizes: 4, 8 and 16 pairs in 64, 128 and 256 tokens.
_TOKENS_PER_PAIR = 16


def _numbered(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{number}" for number in range(count)]


def _without_replacement(draws: Draws, size: int) -> Ints:
    """Turn each row of draws into distinct integers below `size`, in uniformly random order."""
    count = draws.shape[1]
    # Draw j picks among the integers that the earlier draws left. Going backwards, each choice
    # is put back into the pool, which moves the later choices at or above it up by one.
    chosen = integers_below(draws, size - np.arange(count)).T.astype(np.int32, order="C")
    for earlier in reversed(range(count - 1)):
        later = chosen[earlier + 1 :]
        later += later >= chosen[earlier]
    return chosen.T


class MultiQueryRecall(SequenceTask):
    """The task of multi-query associative recall (MQAR), from Zoology by Arora et al. (2023).

    A sequence lists key-value pairs, and then repeats each key once, among filler tokens (blanks).
    After a repeated key, the model must output its value. That value is only a label: the input has
    a blank there, so the value never appears in the input a second time.
    """

    name = "mqar"
    description = "key-value pairs, then each key again among blanks; the target is its value"
    published_settings: ClassVar = {"vocab_size": SOURCE_VOCAB_SIZES[name], "lengths": 64}
    options: Mapping[str, Any] = {"num_kv_pairs": 0, "gap_exponent": 0.99}

    def __init__(self, settings: LanguageSettings) -> None:
        super().__init__(settings)
        self._fixed_pairs = checked_number("num_kv_pairs", self.options["num_kv_pairs"], int, 0)
        exponent = checked_number("gap_exponent", self.options["gap_exponent"], float, 0, 20)
        self._slot_weights = np.arange(1.0, self.longest // 2 + 1) ** -exponent

        min_pairs = int(self._pair_counts(np.array(min(settings.length_counts))))
        self._max_pairs = int(self._pair_counts(np.array(self.longest)))
        self.require_length(4 * min_pairs, f"for num_kv_pairs={min_pairs}")
        self.require_vocab_size(2 * self._max_pairs + 2, f"for num_kv_pairs={self._max_pairs}")

        self._key_count = settings.vocab_size // 2 - 1
        self._value_count = settings.vocab_size - settings.vocab_size // 2
        self.words = [BLANK, *_numbered("k", self._key_count), *_numbered("v", self._value_count)]

    @property
    def chance_level(self) -> float:
        return 1 / self._value_count

    def _pair_counts(self, lengths: Ints) -> Ints:
        if self._fixed_pairs:
            return np.full_like(lengths, self._fixed_pairs)
        return np.maximum(1, lengths // _TOKENS_PER_PAIR)

    def _query_slots(self, span: Span, slot_counts: Ints) -> Ints:
        """Choose where each sequence repeats its keys, by weighted sampling without replacement."""
        # Sorting exponential random times, whose rates are the weights, gives such a sample.
        draws = span.draws("slots", len(self._slot_weights))
        times = -np.log((draws + 0.5) / DRAW_RANGE) / self._slot_weights
        times[np.arange(times.shape[1]) >= slot_counts[:, None]] = np.inf
        return np.argsort(times, axis=1, kind="stable")[:, : self._max_pairs]

    def problems(self, span: Span, lengths: Ints) -> tuple[Ints, Ints, Ints]:
        pair_counts = self._pair_counts(lengths)
        keys = _without_replacement(span.draws("keys", self._max_pairs), self._key_count)
        values = _without_replacement(span.draws("values", self._max_pairs), self._value_count)
        slots = self._query_slots(span, lengths // 2 - pair_counts)

        row, pair = np.nonzero(np.arange(self._max_pairs) < pair_counts[:, None])
        key_words = 1 + keys[row, pair]
        value_words = 1 + self._key_count + values[row, pair]
        query_positions = 2 * (pair_counts[row] + slots[row, pair])

        words = np.zeros((len(lengths), self.longest), np.int32)
        words[row, 2 * pair] = key_words
        words[row, 2 * pair + 1] = value_words
        words[row, query_positions] = key_words
        answers = np.full_like(words, UNSCORED)
        answers[row, query_positions + 1] = value_words
        return words, answers, lengths


class NoisyRecall(SequenceTask):
    """The task of noisy in-context recall, from the MAD benchmark by Poli et al. (2024).

    An example is a sequence of key-value pairs, some of which are replaced by two noise words. A
    key keeps its value throughout an example, and the model must predict that value whenever the
    key appears again. The last pair always repeats an earlier key.
    """

    name = "noisy_recall"
    description = "key-value pairs among noise; the target is the value of a key that returns"
    published_settings: ClassVar = {"vocab_size": SOURCE_VOCAB_SIZES[name], "lengths": 128}
    options: Mapping[str, Any] = {"frac_noise": 0.2, "noise_vocab_size": 16}

    def __init__(self, settings: LanguageSettings) -> None:
        super().__init__(settings)
        self._noise_rate = checked_number("frac_noise", self.options["frac_noise"], float, 0, 1)
        noise_count = checked_number("noise_vocab_size", self.options["noise_vocab_size"], int, 0)
        require(
            noise_count or not self._noise_rate,
            f"noise_vocab_size is 0, but frac_noise={self._noise_rate} asks for noise words. "
            "Raise noise_vocab_size, or set frac_noise to 0.",
        )
        self.require_length(4, "for a pair and its repetition")
        self.require_vocab_size(
            noise_count + 4, f"for two keys, two values and noise_vocab_size={noise_count}"
        )

        self._noise_count = noise_count
        self._key_count = (settings.vocab_size - noise_count) // 2
        self._value_count = settings.vocab_size - noise_count - self._key_count
        self.words = [
            *_numbered("k", self._key_count),
            *_numbered("v", self._value_count),
            *_numbered("n", noise_count),
        ]

    @property
    def chance_level(self) -> float:
        return 1 / self._value_count

    def problems(self, span: Span, lengths: Ints) -> tuple[Ints, Ints, Ints]:
        width = self.longest // 2
        rows = np.arange(len(lengths))
        pairs = np.arange(width)
        last_pair = lengths // 2 - 1
        choices = span.draws("choices", 2)

        is_noise = bernoulli(span.draws("is noise", width), self._noise_rate)
        # One pair before the last is never noise, so that there is always a key to ask for.
        is_noise[rows, integers_below(choices[:, 0], last_pair)] = False
        is_noise |= pairs >= last_pair[:, None]
        keys = np.where(is_noise, -1, integers_below(span.draws("keys", width), self._key_count))
        first_use = _first_occurrences(keys)

        # The last pair asks for one of the distinct keys before it, each equally likely.
        distinct_so_far = np.cumsum((first_use == pairs) & ~is_noise, axis=1)
        rank = integers_below(choices[:, 1], distinct_so_far[:, -1])
        asked = np.argmax(distinct_so_far > rank[:, None], axis=1)
        keys[rows, last_pair] = keys[rows, asked]
        first_use[rows, last_pair] = asked
        is_noise[rows, last_pair] = False

        new_values = self._key_count + integers_below(
            span.draws("values", width), self._value_count
        )
        values = np.take_along_axis(new_values, first_use, axis=1)
        noise = integers_below(span.draws("noise", 2 * width), self._noise_count)
        words = noise + self._key_count + self._value_count
        np.copyto(words[:, 0::2], keys, where=~is_noise)
        np.copyto(words[:, 1::2], values, where=~is_noise)
        answers = np.full_like(words, UNSCORED)
        np.copyto(answers[:, 1::2], values, where=~is_noise & (first_use < pairs))
        return words, answers, 2 * (last_pair + 1)


def _first_occurrences(table: Ints) -> Ints:
    """Return, for each entry of a 2-D array, the first column in its row with the same value."""
    width = table.shape[1]
    columns = np.arange(width)
    # Sorting by value and then by column puts each value's first column at the head of its run.
    values, order = np.divmod(np.sort(table * width + columns, axis=1), width)
    starts_run = np.ones(table.shape, bool)
    starts_run[:, 1:] = values[:, 1:] != values[:, :-1]
    run_starts = np.maximum.accumulate(starts_run * columns, axis=1)
    first = np.empty_like(order)
    np.put_along_axis(first, order, np.take_along_axis(order, run_starts, axis=1), axis=1)
    return first


class SelectiveCopying(SequenceTask):
    """The task of selective copying, from the MAD benchmark by Poli et al. (2024).

    A sequence has some words scattered among filler tokens (blanks), the separator `#`, and one
    more blank for each word. At those last blanks the model must output the words in order. Its
    input there is blank, so it never reads its earlier answers.
    """

    name = "selective_copying"
    description = "words scattered among blanks, then #; the targets are those words in order"
    published_settings: ClassVar = {"vocab_size": SOURCE_VOCAB_SIZES[name], "lengths": 256}
    options: Mapping[str, Any] = {"num_tokens_to_copy": 16}

    def __init__(self, settings: LanguageSettings) -> None:
        super().__init__(settings)
        count = checked_number("num_tokens_to_copy", self.options["num_tokens_to_copy"], int, 1)
        self.require_length(2 * count + 1, f"for num_tokens_to_copy={count}")
        self.require_vocab_size(4, "for two words, the blank and the separator")
        self._copied_count = count
        self._word_count = settings.vocab_size - 2
        self.words = [*_numbered("", self._word_count), BLANK, "#"]

    @property
    def chance_level(self) -> float:
        return 1 / self._word_count

    def problems(self, span: Span, lengths: Ints) -> tuple[Ints, Ints, Ints]:
        count = self._copied_count
        blank = self._word_count
        rows = np.arange(len(lengths))[:, None]
        copied = integers_below(span.draws("words", count), self._word_count)

        # For each blank, choose the word that it comes before.
        blank_counts = lengths - 2 * count - 1
        next_word = integers_below(span.draws("blanks", self.longest), count)
        is_used = np.arange(self.longest) < blank_counts[:, None]
        gaps = np.bincount((rows * count + next_word)[is_used], minlength=copied.size)
        positions = np.cumsum(gaps.reshape(copied.shape) + 1, axis=1) - 1
        mark_positions = positions[:, -1:] + 1

        words = np.full((len(lengths), self.longest), blank, np.int32)
        words[rows, positions] = copied
        words[rows, mark_positions] = blank + 1
        answers = np.full_like(words, UNSCORED)
        answers[rows, mark_positions + 1 + np.arange(count)] = copied
        return words, answers, lengths
