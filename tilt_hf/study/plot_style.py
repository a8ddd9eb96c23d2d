"""How a report names, orders and sizes what it shows. None of it changes a run or a verdict."""

from collections.abc import Collection
from dataclasses import dataclass, field

from tilt_hf.errors import require, unknown_name

_WIDTHS = (2.5, 40)  # inches


@dataclass(frozen=True)
class PlotStyle:
    labels: dict[str, str] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)
    figure_width: float | None = None

    def check(self, names: Collection[str]) -> None:
        """Refuse an impossible width, and any label or rank of something not among `names`."""
        for name in (*self.labels, *self.order):
            if name not in names:
                raise unknown_name("source, control, encoder or target", name, names)
        least, most = _WIDTHS
        require(
            self.figure_width is None or least <= self.figure_width <= most,
            f"figure_width is in inches, from {least} to {most}, and not {self.figure_width}.",
        )

    def label(self, text: str) -> str:
        """Return the label of a name, or of several joined by commas, as in `dyck, shuffled`."""
        parts = (self.labels.get(part, part) for part in text.split(", "))
        return self.labels.get(text) or ", ".join(parts)

    def rank(self, name: str) -> int:
        """Return the name's place in `order`. Names that it leaves out come last."""
        return self.order.index(name) if name in self.order else len(self.order)
