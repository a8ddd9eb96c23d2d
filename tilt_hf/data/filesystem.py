"""This module implements `tilt://`, a read-only filesystem of generated datasets.

`datasets` does not run dataset scripts, but it reads any fsspec URL. The dataset cards in
`tilt_hf/artlang` and `tilt_hf/nilm` point at
`tilt://v1/<dataset>/<config>/<split>-<shard>.<format>`, and each such file is generated as it is
read. An entry point of this package registers the protocol, so `load_dataset` works without
importing tilt_hf first.

Every shard exists in two formats. An Arrow stream gives its first rows at once, while a Parquet
file must be generated whole, because a reader starts at its end.
"""

import io
from collections.abc import Iterator
from functools import lru_cache

import fsspec
import pyarrow.parquet

from tilt_hf.data.generated.catalogue import DATASETS
from tilt_hf.data.generated.config import GeneratedConfig, Shard
from tilt_hf.errors import TiltError
from tilt_hf.storage import Json
from tilt_hf.synthetic import DATA_VERSION

_SUFFIXES = (".arrow", ".parquet")


def url(data: GeneratedConfig, split: str) -> str:
    """Return the `tilt://` pattern that matches the shards of one split."""
    return f"tilt://{DATA_VERSION}/{data.repo}/{data.name}/{split}-*.{data.file_format}"


@lru_cache(maxsize=4)
def _config(folder: str) -> tuple[GeneratedConfig, dict[str, Shard]]:
    """Return the dataset config that a `tilt://` folder stands for, and its shards by path."""
    version, _, rest = folder.partition("/")
    repo, _, name = rest.partition("/")
    if repo not in DATASETS or name not in DATASETS[repo].names:
        raise FileNotFoundError(folder)
    if version != DATA_VERSION:
        raise TiltError(
            f"This dataset card asks for data version {version}, but the installed tilt_hf "
            f"generates version {DATA_VERSION}. Run `tilt-hf stand-in` again to rewrite the card."
        )
    data = DATASETS[repo].from_name(name)
    return data, {
        f"{folder}/{split}-{index:05}{suffix}": shard
        for split in data.sizes
        for index, shard in enumerate(data.shards(split))
        for suffix in _SUFFIXES
    }


class _ParquetFile(pyarrow.BufferReader):
    """A Parquet file in memory that Arrow can read without calling into Python.

    Arrow's threads may outlive the interpreter. If one were still reading a Python `BytesIO` then,
    it could abort the process as it exits. This is a subclass because `datasets` sets attributes on
    the file, which Arrow's own class does not allow.
    """

    @property
    def size(self) -> int:
        """The file's size in bytes. fsspec expects an attribute where Arrow has a method."""
        return int(super().size())


class _ArrowStream(io.RawIOBase):
    """A shard in Arrow's streaming format, whose rows are generated as its bytes are read."""

    size = 0  # The real size is unknown until the whole shard has been generated.

    def __init__(self, data: GeneratedConfig, shard: Shard) -> None:
        self._messages = self._serialized(data, shard)
        self._unread = memoryview(b"")

    @staticmethod
    def _serialized(data: GeneratedConfig, shard: Shard) -> Iterator[pyarrow.Buffer]:
        yield data.features.arrow_schema.serialize()
        for table in data.tables(shard):
            yield from (batch.serialize() for batch in table.to_batches())

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        parts = []
        while size:
            self._unread = self._unread or memoryview(next(self._messages, b""))
            if not self._unread:
                break
            parts.append(self._unread[: size if size > 0 else None])
            self._unread = self._unread[len(parts[-1]) :]
            size -= len(parts[-1])
        return b"".join(parts)


class TiltFileSystem(fsspec.AbstractFileSystem):
    """The fsspec filesystem for `tilt://`, which generates each shard as it is opened."""

    protocol = "tilt"

    def ls(self, path: str, detail: bool = True, **kwargs: object) -> list[Json] | list[str]:
        names = list(_config(self._strip_protocol(path))[1])
        return [self.info(name) for name in names] if detail else names

    def info(self, path: str, **kwargs: object) -> Json:
        path = self._strip_protocol(path)
        if not path.endswith(_SUFFIXES):
            _config(path)
            return {"name": path, "type": "directory", "size": 0}
        self._shard(path)
        return {"name": path, "type": "file", "size": 0}  # unknown until it is generated

    def _open(self, path: str, mode: str = "rb", **kwargs: object) -> _ParquetFile | _ArrowStream:
        if mode != "rb":
            raise PermissionError(f"tilt://{path} is generated, and cannot be written.")
        data, shard = self._shard(self._strip_protocol(path))
        if path.endswith(".arrow"):
            return _ArrowStream(data, shard)
        file = pyarrow.BufferOutputStream()
        pyarrow.parquet.write_table(data.table(shard), file, row_group_size=8000)
        return _ParquetFile(file.getvalue())

    def _shard(self, path: str) -> tuple[GeneratedConfig, Shard]:
        data, shards = _config(path.rpartition("/")[0])
        if path not in shards:
            raise FileNotFoundError(path)
        return data, shards[path]
