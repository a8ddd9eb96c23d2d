"""Sources whose every row follows a random system: a cellular automaton, or a linear RNN."""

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
SIDE, STATES, _CHANNELS, _HIDDEN = 12, 10, 4, 16
FRAME = 2 + (SIDE // 2) ** 2  # tokens
_DISCARDED = 10  # steps, before the first frame
_SHAPES = ((9, STATES, _CHANNELS), (_CHANNELS, _HIDDEN), (_HIDDEN, STATES))
_RNNS, _RNN_WIDTH, _RNN_WORDS, _RADIUS = 1000, 64, 512, 0.9


class CellularAutomata(Lesson):
    """Lee and colleagues' neural cellular automata. A row is two or more frames of one rule.

    The weights are small whole numbers, so every machine computes the same states. A rule is kept
    if over half of the patches of its first two frames differ. They measure gzip's output instead.
    """

    description = "frames of a random cellular automaton on a 12 x 12 torus, in 2 x 2 patches"

    def __init__(self, settings: LanguageSettings) -> None:
        super().__init__(replace(settings, vocab_size=STATES**4))
        self.words = [f"{patch:04}" for patch in range(STATES**4)] + ["[", "]"]

    @property
    def longest(self) -> int:
        return FRAME * max(2, super().longest // FRAME)

    def rule(self, draws: Draws) -> tuple[list[Floats], Ints]:
        """A row's three layers, and its first grid."""
        sizes = np.cumsum([np.prod(shape) for shape in _SHAPES])
        *layers, cells = np.split(draws, sizes)
        weights = [
            (integers_below(d, 201).astype(float) - 100).reshape(s)
            for d, s in zip(layers, _SHAPES, strict=True)
        ]
        return weights, integers_below(cells, STATES).reshape(SIDE, SIDE)

    def row(self, span: Span, frames: int) -> tuple[list[Floats], Ints]:
        """The first rule of a row that is complex enough, and its grids."""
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
        made = Sentences.of(words.values, words.offsets)
        return replace(made, labels=np.where(words.values < STATES**4, made.ids.values, IGNORE))


_CELLS = np.arange(SIDE**2).reshape(SIDE, SIDE)
_AROUND = np.array(
    [np.roll(_CELLS, (-r, -c), (0, 1)).ravel() for r, c in product((-1, 0, 1), repeat=2)]
)


def _next_grid(grid: Ints, weights: list[Floats]) -> Ints:
    channels = weights[0][np.arange(9)[:, None], grid.ravel()[_AROUND]].sum(0)
    return ((channels @ weights[1]).clip(0) @ weights[2]).argmax(1).reshape(SIDE, SIDE)


def _patches(grids: Ints) -> Ints:
    """[frames, 36]: the four states of each patch, read as the digits of a number."""
    blocks = grids.reshape(-1, SIDE // 2, 2, SIDE // 2, 2).swapaxes(2, 3)
    return blocks.reshape(len(grids), -1, 4) @ STATES ** np.arange(3, -1, -1)


class RandomRnns(Language):
    """A row is sampled from one of 1,000 linear RNNs that the seed fixes, over up to 512 words."""

    description = "words sampled from one of 1,000 random linear RNNs"
    uses = frozenset()

    def __init__(self, settings: LanguageSettings) -> None:
        super().__init__(replace(settings, vocab_size=min(settings.vocab_size, _RNN_WORDS)))
        self.words = [str(word) for word in range(self.settings.vocab_size)]

    def generate(self, span: Span) -> Sentences:
        lengths = self.lengths(span.draws("length", 1)[:, 0])
        chosen, rows = integers_below(span.draws("rnn", 1)[:, 0], _RNNS), []
        for number, length, draws in zip(
            chosen, lengths, span.draws("words", self.longest), strict=True
        ):
            recurrent, inputs, outputs = rnn_weights(
                self.settings.seed, len(self.words), int(number)
            )
            state, row = np.zeros(_RNN_WIDTH), []
            for share in draws[:length] / DRAW_RANGE:
                totals = np.exp(outputs @ state).cumsum()
                row.append(int(totals.searchsorted(share * totals[-1], "right")))
                state = recurrent @ state + inputs[row[-1]]
            rows.append(row)
        words = Ragged.from_rows(rows)
        return Sentences.of(words.values, words.offsets)


@lru_cache(_RNNS)
def rnn_weights(seed: int, words: int, number: int) -> tuple[NDArray[np.float32], ...]:
    """The recurrent matrix, and the input and output weights of each word."""
    stream = Stream(seed, "rnn", number, width=_RNN_WIDTH).rows(0, 2 * (_RNN_WIDTH + 2 * words))
    one, other = np.split((stream + 0.5) / DRAW_RANGE, 2)
    normal = np.sqrt(-2 * np.log(one)) * np.cos(2 * np.pi * other)
    recurrent, inputs, outputs = np.split(normal, [_RNN_WIDTH, _RNN_WIDTH + words])
    radius = round(float(np.abs(np.linalg.eigvals(recurrent)).max()), 4)  # the same on any machine
    scaled = (recurrent * _RADIUS / radius, inputs / np.sqrt(words), outputs / 8)
    return tuple(weights.astype(np.float32) for weights in scaled)
