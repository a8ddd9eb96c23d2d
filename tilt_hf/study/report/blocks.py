"""What a report is made of. Every string here is plain text, which each format escapes."""

from dataclasses import dataclass

from matplotlib.figure import Figure


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Text:
    text: str
    is_warning: bool = False


@dataclass(frozen=True)
class Table:
    name: str  # of its file
    caption: str
    header: list[str]
    rows: list[list[str]]
    labels: int = 1  # the columns of words, before those of numbers
    is_detail: bool = False  # folded away on the page

    def without_empty_columns(self) -> "Table":
        kept = [i for i in range(len(self.header)) if any(row[i] for row in self.rows)]
        header, *rows = ([row[i] for i in kept] for row in (self.header, *self.rows))
        labels = sum(index < self.labels for index in kept)
        return Table(self.name, self.caption, header, rows, labels, self.is_detail)


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    figure: Figure


Block = Heading | Text | Table | Picture
