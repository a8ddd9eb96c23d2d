"""These helpers write the same known rows in every accepted layout, format and naming."""

import csv
import gzip
import io
import json
import random

import pyarrow
import pyarrow.parquet
from hypothesis import strategies as st

SPLITS = ("train", "validation", "test")
TABLES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".jsonl.gz")
WORDS = {
    "train": ("train", "training", "Train"),
    "validation": ("valid", "validation", "val", "dev", "DEV"),
    "test": ("test", "testing", "eval", "Test"),
}
# `{}` is a split's word. A `#` is a shard's number, and makes several files.
NAMINGS = (
    *("{}", "ptb.{}", "{}_set", "my-{}-2", "data/{}-0000#-of-00002", "{}.part#", "corpus{}"),
    *("{}/data", "{}/#", "splits/news_{}/deep/x#"),
)
CLUTTER = ("README.md", "LICENSE", ".DS_Store", "__pycache__/a.pyc", "logo.png")


def known_rows(seed, sizes=(40, 6, 7)):
    """Return rows by split. Each text has a unique word, which starts like its split's name."""
    generator = random.Random(seed)
    common = ["the", "cat", "sees", "a", "café", "NA", "007", "dog", ",", "猫"]

    def row(split, number):
        words = [f"{split[:2]}q{number}z"] * 2 + generator.choices(common, k=7)
        return {"text": " ".join(words), "label": "ab"[number % 2]}

    return {s: [row(s, n) for n in range(size)] for s, size in zip(SPLITS, sizes, strict=True)}


def as_tree(text):
    rows = enumerate(text.split(), 1)
    return "".join(f"{n}\t{word}\t_\tX\t_\t_\t{n - 1}\tdep\t_\t_\n" for n, word in rows) + "\n"


def write_rows(path, rows):
    """Write rows in the format that the file's suffix names, and return the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    kind = "." + path.name.removesuffix(".gz").rpartition(".")[2]
    if kind == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return path
    if kind in (".csv", ".tsv"):
        writer = csv.DictWriter(file := io.StringIO(), rows[0], delimiter=",\t"[kind == ".tsv"])
        writer.writeheader()
        writer.writerows(rows)
        text = file.getvalue()
    elif kind == ".json":
        text = json.dumps(rows, indent=1)
    else:
        line = {".jsonl": json.dumps, ".conllu": lambda row: as_tree(row["text"])[:-1]}
        text = "".join(line.get(kind, lambda row: row["text"])(row) + "\n" for row in rows)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


@st.composite
def layouts(draw, suffixes):
    """Draw a function that writes splits into a folder, and returns the clutter that it adds."""
    naming = draw(st.sampled_from(NAMINGS))
    suffix = draw(st.sampled_from(suffixes))
    words = {split: draw(st.sampled_from(spellings)) for split, spellings in WORDS.items()}
    clutter = draw(st.lists(st.sampled_from(CLUTTER), unique=True))

    def write(folder, splits):
        for split, rows in splits.items():
            shards = [rows[::2], rows[1::2]] if "#" in naming else [rows]
            for number, shard in enumerate(shards):
                name = naming.format(words[split]).replace("#", str(number))
                write_rows(folder / f"{name}{suffix}", shard)
        for name in clutter:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(
                b"About.\n" if name[0].isupper() else b"\x89PNG\0\0\1\xff" * 9
            )
        return [name.partition("/")[0] for name in clutter]

    return write
