"""This module holds the display options of a study's report. They affect no run or result."""

from collections.abc import Collection
from dataclasses import dataclass, field

from tilt_hf.errors import require, unknown_name

_MIN_WIDTH = 2.5  # inches
_MAX_WIDTH = 40


@dataclass(frozen=True)
class PlotStyle:
    """The labels, the order and the figure width that a study's report uses.

    Attributes:
        labels: The text to show in place of the name of a pretraining source, a baseline, an
            encoder or a target task.
        order: The names to show first, in this order.
        figure_width: The width of every figure in inches, or None to let each choose its width.
    """

    labels: dict[str, str] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)
    figure_width: float | None = None

    def check(self, names: Collection[str]) -> None:
        """Raise a `TiltError` if the figure width is out of range or a name is unknown.

        `names` lists what may be relabelled or reordered: the study's pretraining sources,
        baselines, encoders and target tasks.
        """
        for name in (*self.labels, *self.order):
            if name not in names:
                raise unknown_name("source, control, encoder or target", name, names)
        require(
            self.figure_width is None or _MIN_WIDTH <= self.figure_width <= _MAX_WIDTH,
            f"figure_width must be between {_MIN_WIDTH} and {_MAX_WIDTH} inches, but it is "
            f"{self.figure_width}. Choose a width in that range, such as 3.3 for one column of a "
            "paper.",
        )

    def label(self, text: str) -> str:
        """Return the text to show for a name.

        In a compound name such as `dyck, shuffled`, each part gets its label separately.
        """
        parts = (self.labels.get(part, part) for part in text.split(", "))
        return self.labels.get(text) or ", ".join(parts)

    def rank(self, name: str) -> int:
        """Return a sort key for a name: its index in `order`, or last if it is not listed."""
        return self.order.index(name) if name in self.order else len(self.order)
