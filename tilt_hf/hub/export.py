"""This module exports a generated dataset as files that other tools can read.

It holds one shard in memory at a time, and an interrupted export can be resumed.
"""

import io
import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
from filelock import FileLock

from tilt_hf.config.identity import without_unrecorded_digests
from tilt_hf.data.files.treebank import as_conllu
from tilt_hf.data.generated.artlang import LanguageConfig
from tilt_hf.data.generated.config import GeneratedConfig, Shard
from tilt_hf.errors import TiltError, errors_located_at, require, unknown_name
from tilt_hf.storage import (
    Json,
    atomic_path,
    read_versioned,
    require_no_links_out,
    write_json,
    writing_to,
)
from tilt_hf.synthetic.language import Language, Span

FORMAT_VERSION = 1
MANIFEST = ".tilt_hf.json"  # It is hidden, so that data loaders do not read it as data.
# This maps each format to the suffix of its files.
FORMATS = {
    "parquet": "parquet",
    "jsonl": "jsonl",
    "text": "txt",
    "conllu": "conllu",
}


def parquet_files(data: GeneratedConfig) -> dict[str, Shard]:
    files = {}
    for split in data.sizes:
        shards = data.shards(split)
        for index, shard in enumerate(shards):
            files[f"{split}-{index:05}-of-{len(shards):05}.parquet"] = shard
    return files


def parquet_bytes(table: pa.Table) -> bytes:
    file = io.BytesIO()
    pyarrow.parquet.write_table(table, file, row_group_size=8000, write_page_index=True)
    return file.getvalue()


def export(data: GeneratedConfig, folder: Path, format: str = "parquet") -> list[Path]:
    """Write every split of a generated dataset to `folder`, and return the paths of the files.

    Files that an earlier call completed are not written again, so an interrupted call can resume.
    """
    if format not in FORMATS:
        raise unknown_name("format", format, FORMATS)
    require(
        format != "text" or "label" not in data.features,
        f"Plain text has no place for the labels of {data.name}. Use jsonl or parquet.",
    )
    language = data.language if isinstance(data, LanguageConfig) else None
    require(
        format != "conllu" or (language is not None and language.has_trees),
        f"{data.name} has no dependency trees, so it cannot be exported as conllu. Choose another "
        "format, or define the method `tree` if the language is your own.",
    )
    if format == "parquet":
        files = {name: [shard] for name, shard in parquet_files(data).items()}
    else:
        files = {f"{split}.{FORMATS[format]}": data.shards(split) for split in data.sizes}
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        require_no_links_out(folder, ".lock")
        with FileLock(folder / ".lock"):
            manifest = _claim_folder(folder, {"format": format} | data.identity(), list(files))
            for name, shards in files.items():
                if not (folder / name).exists():
                    with atomic_path(folder / name) as path, path.open("wb") as file:
                        for shard in shards:
                            file.writelines(
                                _encode_trees(language, shard)
                                if language and format == "conllu"
                                else _encode_table(data.table(shard), format)
                            )
                    manifest["bytes"][name] = (folder / name).stat().st_size
                    write_json(folder / MANIFEST, manifest)
    return [folder / name for name in files]


def _claim_folder(folder: Path, identity: Json, names: list[str]) -> Json:
    """Check that a dataset can be written to `folder`, and return the folder's manifest.

    The folder must have none of the files in `names`, unless they were written with the same
    `identity`, which is the dataset's settings and the file format. The manifest is a JSON file
    that records `identity` and the size of each completed file.
    """
    manifest: Json = {"format_version": FORMAT_VERSION, "export": identity, "bytes": {}}
    existing = [folder / name for name in names if (folder / name).exists()]
    if not (folder / MANIFEST).is_file():
        if existing:
            raise TiltError(f"{existing[0]} exists already. Use another output_dir.")
        write_json(folder / MANIFEST, manifest)
        return manifest
    manifest |= {"export": {}} | read_versioned(folder / MANIFEST, FORMAT_VERSION)
    stored = manifest["export"]
    sizes = manifest["bytes"]
    differing = [
        key
        for key in without_unrecorded_digests(identity, stored) | stored
        if stored.get(key) != identity.get(key)
    ]
    require(
        not differing,
        f"{folder} holds an export with another {' and '.join(differing)}. Use another output_dir.",
    )
    for path in existing:
        require(
            sizes.get(path.name) in (None, path.stat().st_size),
            f"{path} has been cut or edited since it was exported. Move it away, and run the same "
            "command to write it again.",
        )
    return manifest


def _encode_table(table: pa.Table, format: str) -> Iterator[bytes]:
    if format == "parquet":
        yield parquet_bytes(table)
        return
    for batch in table.to_batches(4096):
        lines = (
            batch["text"].to_pylist() if format == "text" else map(json.dumps, batch.to_pylist())
        )
        yield "".join(f"{line}\n" for line in lines).encode()


def _encode_trees(language: Language, shard: Shard) -> Iterator[bytes]:
    """Yield one shard of a made-up language's sentences as dependency trees in CoNLL-U format.

    They are the same sentences that the text, JSONL and Parquet files would hold.
    """
    span = Span(language.settings.seed, shard.split, shard.start, shard.stop)
    for number, dice in enumerate(span.dice(), shard.start):
        words, heads, *labels = language.tree(dice)
        relations = labels[0] if labels else ["dep" if head else "root" for head in heads]
        with errors_located_at(f"Tree {number} of {language.address}"):
            yield as_conllu(f"{shard.split}-{number}", words, heads, relations).encode()
