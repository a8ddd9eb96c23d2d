"""The one archive of results and logs. A later command carries on from what it holds."""

import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

# What a study's folder gives to the archive. Weights are left out, since they are large.
_OF_A_STUDY = ("study.json", "results.jsonl", "runs/*/*.log", "runs/*/*.failed", "report/**/*")
_STUDY = "study"


@dataclass(frozen=True)
class Archive:
    """Packs the folder `results` and the small files of the folder `study` into `path`."""

    path: Path
    results: Path
    study: Path

    def restore(self) -> None:
        """Unpack an earlier archive, if there is one, into the two folders."""
        if not self.path.is_file():
            return
        with zipfile.ZipFile(self.path) as archive:
            for member in archive.infolist():
                folder, *rest = PurePosixPath(member.filename).parts
                if folder != _STUDY:
                    archive.extract(member, self.results)
                elif rest and rest[0] != "report":  # the study writes its report again
                    member.filename = "/".join(rest)
                    archive.extract(member, self.study)

    def write(self) -> None:
        """Replace the archive in one step, so that a kill leaves the last one whole."""
        files = {path.relative_to(self.results): path for path in self.results.rglob("*")}
        for pattern in _OF_A_STUDY:
            files |= {_STUDY / p.relative_to(self.study): p for p in self.study.glob(pattern)}
        partial = self.path.with_name(f".{self.path.name}.partial")
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, path in sorted(files.items()):
                try:
                    archive.writestr(name.as_posix(), path.read_bytes())
                except (FileNotFoundError, IsADirectoryError):  # a running study removes files
                    continue
        partial.replace(self.path)
