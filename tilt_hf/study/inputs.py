"""The digests of what a run reads. They follow content, so moving a file changes no run."""

from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

from tilt_hf.data.corpus.origins import find_origin
from tilt_hf.data.files.named import NAMED_DATA
from tilt_hf.data.files.splits import existing, require_splits, split_files
from tilt_hf.data.pretraining.sources import language_of
from tilt_hf.errors import require
from tilt_hf.reading import suffix
from tilt_hf.settings.common import ELMO
from tilt_hf.settings.pretraining import LANGUAGE_SHAPING, CorpusSettings, PretrainSettings
from tilt_hf.settings.tasks import CLASSIFY, TASKS
from tilt_hf.storage import file_digest, value_digest
from tilt_hf.synthetic import DATA_VERSION
from tilt_hf.synthetic.nilm.registry import NILM_TASKS, get_task, is_task
from tilt_hf.synthetic.own_code import file_of
from tilt_hf.synthetic.registry import LANGUAGES, mixed_parts

# The settings that decide a source's digest.
_SOURCE_SETTINGS = (
    *("source", "vocab_size", "lengths_from"),
    *LANGUAGE_SHAPING,
    *(field.name for field in fields(CorpusSettings)),
)


class Inputs:
    """Each is looked at once. `versions` are the Hub datasets' commits at the last planning."""

    def __init__(self, versions: dict[str, str]) -> None:
        self.versions = dict(versions)
        self.data, self.model = cache(self._data), cache(self._model)
        self._sources: dict[str, tuple[str, Any]] = {}

    def source(self, settings: PretrainSettings) -> tuple[str, Any]:
        """A word for it in folder names, and its digest."""
        key = repr([getattr(settings, name) for name in _SOURCE_SETTINGS])
        if key not in self._sources:
            self._sources[key] = self._source(settings)
        return self._sources[key]

    def _source(self, settings: PretrainSettings) -> tuple[str, Any]:
        if language := language_of(settings):
            name = "language" if language.sha256 else language.name
            return name, [name, language.identity()]
        require(
            settings.source not in LANGUAGES,
            f"{settings.source} is a language, and a path in the working directory too. Run the "
            "study from another folder.",
        )
        origin = find_origin(settings.source, settings)
        request, version = value_digest(origin.request()), origin.version()
        if version:
            self.versions[request] = version
        require(
            version is not None or request in self.versions,
            f"{origin.name} is streamed from the Hub, which cannot be reached. Download its text, "
            f"and put that in its place with --data {settings.source}=PATH.",
        )
        return "corpus", [request, self.versions.get(request), settings.corpus_choices()]

    def _data(self, data: str, task: str) -> Any:
        spec = TASKS[task]
        if spec.data_format is None:
            return data
        if data in NAMED_DATA:
            NAMED_DATA[data].require_task(spec)
            NAMED_DATA[data].files()  # now, and not by every worker at once
            return NAMED_DATA[data].sha256
        if is_task(data):
            fits = spec.data_format is CLASSIFY.data_format
            require(fits, f"{data} is data for the task {CLASSIFY.name}, not for {task}.")
            return [DATA_VERSION, get_task(data).sha256 or data]
        path = existing(data, [*NAMED_DATA, *NILM_TASKS])
        if not path.is_dir():
            return [suffix(path), file_digest(path)]
        files = split_files(path, spec.data_format.suffix)
        require_splits(path, files, spec.data_format.splits)
        return {
            split: [[suffix(p), file_digest(p)] for p in files[split]] for split in sorted(files)
        }

    def _model(self, name: str, task: str, with_weights: bool) -> Any:
        """Of a checkpoint's config and tokenizer, and perhaps its weights. It must fit `task`."""
        from tilt_hf.families import family_of
        from tilt_hf.hub.pull import checkpoint_files
        from tilt_hf.training.bodies.loading import Checkpoint
        from tilt_hf.training.bodies.transplanting import require_fit

        found = Checkpoint.elmo() if name == ELMO else Checkpoint.open(name, weights=with_weights)
        require_fit(family_of(found.config), TASKS[task])
        if found.folder is None:
            return name
        return [file_digest(path) for path in checkpoint_files(found.folder, weights=with_weights)]


def file_stamps(name: str) -> dict[str, str]:
    """For each local file or folder in a setting, a text that changes whenever it is written to."""
    found = {}
    for _, part in mixed_parts(name):
        path = Path(file_of(part))
        if path.is_absolute():
            files = [file for file in (path, *sorted(path.rglob("[!.]*"))) if file.is_file()]
            found[part] = value_digest([(f.stat().st_size, f.stat().st_mtime_ns) for f in files])
    return found
