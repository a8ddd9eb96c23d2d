"""Defines languages whose rows come from a random cellular automaton or a random linear RNN."""

from dataclasses import replace
from functools import lru_cache
from itertools import count, product

import numpy as np
from numpy.typing import NDArray

from tilt_hf.seeding import DRAW_RANGE, Draws, Stream, integers_below
from tilt_hf.synthetic.language import Language, LanguageSettings, Sentences, Span
from tilt_hf.synthetic.lessons import Lesson
from tilt_hf.tokens import IGNORE, Ints, Ragged

Floats = NDArray[np.float64]
SIDE = 12
STATES = 10
_CHANNELS = 4
_HIDDEN = 16
# A frame is one state of the grid: a token for each 2 x 2 patch, and a start and an end mark.
FRAME = 2 + (SIDE // 2) ** 2
# The automaton runs for this many steps before its first frame is recorded.
_DISCARDED = 10
_SHAPES = ((9, STATES, _CHANNELS), (_CHANNELS, _HIDDEN), (_HIDDEN, STATES))
_RNNS = 1000
_RNN_WIDTH = 64
_RNN_WORDS = 512
_RADIUS = 0.9


class CellularAutomata(Lesson):
    """A language whose sequences come from the neural cellular automata of Lee and colleagues.

    Each sequence shows two or more successive states (frames) of a grid under one random update
    rule. The rule's weights are small integers, so every machine computes the same states. A rule
    is kept only if it is complex enough: more than half of the 2 x 2 patches in its first two
    frames must be distinct. The paper measures complexity by the size of gzip's output instead.
    """

    description = "frames of a random cellular automaton on a 12 x 12 torus, in 2 x 2 patches"

    def __init__(self, settings: LanguageSettings) -> None:
        super().__init__(replace(settings, vocab_size=STATES**4))
        self.words = [f"{patch:04}" for patch in range(STATES**4)] + ["[", "]"]

    @property
    def longest(self) -> int:
        return FRAME * max(2, super().longest // FRAME)

    def rule(self, draws: Draws) -> tuple[list[Floats], Ints]:
        """Build the three weight arrays of a random update rule, and a random initial grid."""
        sizes = np.cumsum([np.prod(shape) for shape in _SHAPES])
        *layers, cells = np.split(draws, sizes)
        weights = [
            (integers_below(d, 201).astype(float) - 100).reshape(s)
            for d, s in zip(layers, _SHAPES, strict=True)
        ]
        return weights, integers_below(cells, STATES).reshape(SIDE, SIDE)

    def row(self, span: Span, frames: int) -> tuple[list[Floats], Ints]:
        """Draw update rules until one gives varied grids, and return its weights and grids."""
        width = SIDE**2 + sum(int(np.prod(shape)) for shape in _SHAPES)
        for attempt in count():
            weights, grid = self.rule(span.draws(f"rule {attempt}", width)[0])
            grids = [grid]
            for step in range(_DISCARDED + frames - 1):
                grids.append(_next_grid(grids[-1], weights))
                if (
                    step == _DISCARDED
                    and len(np.unique(_patches(np.array(grids[-2:])))) <= FRAME - 2
                ):
                    break
            else:
                return weights, np.array(grids[_DISCARDED:])
        raise AssertionError

    def generate(self, span: Span) -> Sentences:
        rows = []
        for index, length in enumerate(self.lengths(span.draws("length", 1)[:, 0]), span.start):
            grids = self.row(replace(span, start=index, stop=index + 1), max(2, length // FRAME))[1]
            marked = np.pad(
                _patches(grids),
                ((0, 0), (1, 1)),
                constant_values=((0, 0), (STATES**4, STATES**4 + 1)),
            )
            rows.append(marked.ravel().tolist())
        words = Ragged.from_rows(rows)
        sentences = Sentences.of(words.values, words.offsets)
        return replace(
            sentences, labels=np.where(words.values < STATES**4, sentences.ids.values, IGNORE)
        )


_CELLS = np.arange(SIDE**2).reshape(SIDE, SIDE)
_AROUND = np.array(
    [np.roll(_CELLS, (-r, -c), (0, 1)).ravel() for r, c in product((-1, 0, 1), repeat=2)]
)


def _next_grid(grid: Ints, weights: list[Floats]) -> Ints:
    channels = weights[0][np.arange(9)[:, None], grid.ravel()[_AROUND]].sum(0)
    return ((channels @ weights[1]).clip(0) @ weights[2]).argmax(1).reshape(SIDE, SIDE)


def _patches(grids: Ints) -> Ints:
    """Convert grids into tokens of shape [frames, 36], with one token for each 2 x 2 patch.

    The states of a patch's four cells are the digits of its token.
    """
    blocks = grids.reshape(-1, SIDE // 2, 2, SIDE // 2, 2).swapaxes(2, 3)
    return blocks.reshape(len(grids), -1, 4) @ STATES ** np.arange(3, -1, -1)


class RandomRnns(Language):
    """A language in which each row is sampled from one of 1,000 random linear RNNs.

    The seed determines the RNNs, and the vocabulary has at most 512 words.
    """

    description = "words sampled from one of 1,000 random linear RNNs"
    uses = frozenset()

    def __init__(self, settings: LanguageSettings) -> None:
        super().__init__(replace(settings, vocab_size=min(settings.vocab_size, _RNN_WORDS)))
        self.words = [str(word) for word in range(self.settings.vocab_size)]

    def generate(self, span: Span) -> Sentences:
        lengths = self.lengths(span.draws("length", 1)[:, 0])
        chosen = integers_below(span.draws("rnn", 1)[:, 0], _RNNS)
        rows = []
        for number, length, draws in zip(
            chosen, lengths, span.draws("words", self.longest), strict=True
        ):
            recurrent, inputs, outputs = rnn_weights(
                self.settings.seed, len(self.words), int(number)
            )
            state = np.zeros(_RNN_WIDTH)
            row = []
            for share in draws[:length] / DRAW_RANGE:
                totals = np.exp(outputs @ state).cumsum()
                row.append(int(totals.searchsorted(share * totals[-1], "right")))
                state = recurrent @ state + inputs[row[-1]]
            rows.append(row)
        words = Ragged.from_rows(rows)
        return Sentences.of(words.values, words.offsets)


@lru_cache(_RNNS)
def rnn_weights(seed: int, words: int, number: int) -> tuple[NDArray[np.float32], ...]:
    """Return the recurrent matrix, the input embeddings and the output embeddings of one RNN."""
    stream = Stream(seed, "rnn", number, width=_RNN_WIDTH).rows(0, 2 * (_RNN_WIDTH + 2 * words))
    # The Box-Muller transform turns two uniform numbers into a normally distributed one.
    first, second = np.split((stream + 0.5) / DRAW_RANGE, 2)
    normal = np.sqrt(-2 * np.log(first)) * np.cos(2 * np.pi * second)
    recurrent, inputs, outputs = np.split(normal, [_RNN_WIDTH, _RNN_WIDTH + words])
    # Rounding makes the spectral radius the same on every machine.
    radius = round(float(np.abs(np.linalg.eigvals(recurrent)).max()), 4)
    scaled = (recurrent * _RADIUS / radius, inputs / np.sqrt(words), outputs / 8)
    return tuple(weights.astype(np.float32) for weights in scaled)
