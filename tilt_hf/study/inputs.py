"""The digests of what a run reads. They follow content, so moving a file changes no run."""

from dataclasses import fields
from functools import cache
from typing import Any, NamedTuple

from tilt_hf.data.corpus.origins import find_origin
from tilt_hf.data.documents.store import TextSource
from tilt_hf.data.files.labelled import TableOptions, chosen_input, splits_to_train
from tilt_hf.data.files.named import NAMED_DATA
from tilt_hf.data.files.pairs import read_pairs
from tilt_hf.data.files.splits import existing, require_splits, split_files
from tilt_hf.data.pretraining.sources import language_of
from tilt_hf.errors import require
from tilt_hf.notes import collecting_notes
from tilt_hf.reading import suffix
from tilt_hf.settings.common import ELMO
from tilt_hf.settings.controls import BASELINES
from tilt_hf.settings.pretraining import LANGUAGE_SHAPING, CorpusSettings, PretrainSettings
from tilt_hf.settings.tasks import CLASSIFY, DOCUMENTS, PAIR_FILES, TASKS
from tilt_hf.settings.transferring import BPE, FUTURE_ENCODER, TransferSettings
from tilt_hf.storage import file_digest, value_digest
from tilt_hf.synthetic import DATA_VERSION, data_version
from tilt_hf.synthetic.nilm.examples import NilmExamples
from tilt_hf.synthetic.nilm.registry import NILM_TASKS, get_task, is_task
from tilt_hf.synthetic.registry import LANGUAGES

# The settings that decide a source's digest.
_SOURCE_SETTINGS = (
    *("source", "vocab_size", "lengths_from"),
    *LANGUAGE_SHAPING,
    *(field.name for field in fields(CorpusSettings)),
)


class Content(NamedTuple):
    digest: Any
    helpers: str | None = None  # the digest of the modules that a user's class imports


class Inputs:
    """Each is looked at once. `versions` are the Hub datasets' commits at the last planning."""

    def __init__(self, versions: dict[str, str]) -> None:
        self.versions = dict(versions)
        self.model, self.sample = cache(_model), cache(_sample)
        self._data = cache(_data)
        self._sources: dict[str, tuple[str, Content]] = {}

    def of_run(self, settings: PretrainSettings | TransferSettings) -> str:
        """One digest of all that a run reads, but for an encoder that the study itself makes."""
        if isinstance(settings, PretrainSettings):
            content, name = self.source(settings)[1], settings.architecture
            return value_digest([content, name and self.model(name, bool(settings.keep_weights))])
        is_given = settings.model not in (*BASELINES, FUTURE_ENCODER)
        model = is_given and self.model(settings.model, settings.uses_checkpoint)
        return value_digest([self.data(settings), model])

    def data(self, settings: TransferSettings) -> Content:
        content = self._data(
            settings.data,
            settings.task_spec.name,
            TableOptions.of(settings),
            settings.num_documents,
        )
        if settings.task_spec.data_format is DOCUMENTS:
            content = Content([content.digest[0], self._version(*content.digest)])
        if settings.tokenizer not in (None, BPE):
            content = content._replace(
                digest=[content.digest, self.model(settings.tokenizer, False)]
            )
        return content

    def _version(self, request: str, name: str, version: str | None) -> str | None:
        """The commit of a Hub dataset, or the one at the last planning if it cannot be asked."""
        if version:
            self.versions[request] = version
        require(
            version is not None or request in self.versions,
            f"{name} is streamed from the Hub, which cannot be reached. Download its text, "
            f"and put that in its place with --data {name}=PATH.",
        )
        return self.versions.get(request)

    def source(self, settings: PretrainSettings) -> tuple[str, Content]:
        """A word for it in folder names, and its digests."""
        key = repr([getattr(settings, name) for name in _SOURCE_SETTINGS])
        if key not in self._sources:
            self._sources[key] = self._source(settings)
        return self._sources[key]

    def _source(self, settings: PretrainSettings) -> tuple[str, Content]:
        if language := language_of(settings):
            name = "language" if language.sha256 else language.name
            digest = [name, language.identity() | data_version()]
            return name, Content(digest, language.helpers_sha256)
        require(
            settings.source not in LANGUAGES,
            f"{settings.source} is a language, and a path in the working directory too. Run the "
            "study from another folder.",
        )
        origin = find_origin(settings.source, settings)
        request = value_digest(origin.request())
        version = self._version(request, settings.source, origin.version())
        return "corpus", Content([request, version, settings.corpus_choices()])


def _data(data: str, task: str, table: TableOptions, documents: int | None) -> Content:
    spec = TASKS[task]
    if spec.data_format is None:
        return Content([data, data_version()] if data_version() else data)
    with collecting_notes():
        if spec.data_format is DOCUMENTS:
            source = TextSource.find(data, table.text_column, table.encoding, documents)
            return Content(
                [value_digest(source.request()), data, source.hub.version() if source.hub else ""]
            )
        if spec.data_format is PAIR_FILES:
            return Content(value_digest(read_pairs(data, table.encoding)[1]))
    if data in NAMED_DATA:
        NAMED_DATA[data].require_task(spec)
        NAMED_DATA[data].files()  # now, and not by every worker at once
        return Content(NAMED_DATA[data].sha256)
    if is_task(data):
        fits = spec.data_format is CLASSIFY.data_format
        require(fits, f"{data} is data for the task {CLASSIFY.name}, not for {task}.")
        made = get_task(data)
        return Content([DATA_VERSION, made.sha256 or data], made.helpers_sha256)
    path = existing(data, [*NAMED_DATA, *NILM_TASKS])
    digest: Any
    if path.is_dir():
        files = split_files(path, spec.data_format.suffix)
        require_splits(path, files, spec.data_format.splits)
        digest = {split: [[suffix(p), file_digest(p)] for p in files[split]] for split in files}
    else:
        digest = [suffix(path), file_digest(path)]
    column = chosen_input(data, table)
    return Content([digest, column] if column else digest)


def _model(name: str, with_weights: bool) -> Any:
    """Of a checkpoint's config and tokenizer, and perhaps its weights."""
    from tilt_hf.hub.pull import checkpoint_files, locate
    from tilt_hf.training.bodies.loading import newest_checkpoint

    if name == ELMO:
        return name
    with collecting_notes():
        folder = newest_checkpoint(locate(name, weights=with_weights))
    files = checkpoint_files(folder, weights=with_weights)
    return [file_digest(path) for path in files]


def _sample(data: str, table: TableOptions) -> list[str]:
    """Some training inputs of a classification target. Every run on it has them."""
    if is_task(data):
        return [row["input"] for row in NilmExamples(data).rows("train", 0, 200)]
    with collecting_notes():
        return [row.problem() for row in splits_to_train(data, table)[0].examples["train"][:200]]
