"""The digests of what a run reads. They follow content, so moving a file changes no run."""

from functools import cache
from typing import NamedTuple

from tilt_hf.config.controls import BASELINES
from tilt_hf.config.fields import FUNCTIONS
from tilt_hf.config.perturbations import HOPS
from tilt_hf.config.presets import Values
from tilt_hf.config.pretrain import LANGUAGE_SHAPING, CorpusOptions, PretrainConfig
from tilt_hf.config.run import ELMO
from tilt_hf.config.tasks import (
    CLASSIFY,
    DOCUMENTS,
    LANGUAGE,
    OWN_SOURCE,
    PAIR_FILES,
    PARSE,
    TABLE,
)
from tilt_hf.config.transfer import BPE, FUTURE_ENCODER, TransferConfig
from tilt_hf.data.examples import in_fixed_order
from tilt_hf.data.files.layout import UNSPLIT
from tilt_hf.data.files.named import NAMED_DATA
from tilt_hf.data.files.resolve import DataSource, ReadOptions
from tilt_hf.data.files.text import TextReader
from tilt_hf.data.files.token_ids import IDS, TokenIdDecoder
from tilt_hf.data.labelled import LabelledReader, LabelledText, chosen_input, labelled_data
from tilt_hf.data.labels import LabelsAreScores
from tilt_hf.data.load import load_target, locate_target
from tilt_hf.data.nilm_files import nilm_task_for
from tilt_hf.data.pairs import read_pairs
from tilt_hf.data.pretraining.id_source import holds_token_ids
from tilt_hf.data.pretraining.sources import language_for
from tilt_hf.data.store import Splits, Store
from tilt_hf.errors import TiltError, collecting_notes, require
from tilt_hf.storage import Json, file_digest, value_digest
from tilt_hf.synthetic import DATA_VERSION, data_version
from tilt_hf.synthetic.nilm.examples import NilmExamples
from tilt_hf.synthetic.nilm.registry import get_task, is_task
from tilt_hf.synthetic.registry import LANGUAGES, get_language
from tilt_hf.user_code import is_import_path, load_function
from tilt_hf.user_code.model_classes import register_class

# The settings that decide a source's digest.
_SOURCE_SETTINGS = (
    *("source", "vocab_size", "lengths_from", "perturb", "tokenizer"),
    *LANGUAGE_SHAPING,
    *CorpusOptions.model_fields,
)


class Content(NamedTuple):
    digest: object
    helpers: str | None = None  # the digest of the modules that a user's class imports
    reading: object = None  # its files' digests, or True, where it is read from a user's data
    choices: Values | None = None  # the settings that read a corpus


class InputDigests:
    """Each is looked at once. `versions` are the Hub datasets' commits at the last planning."""

    def __init__(self, versions: dict[str, str]) -> None:
        self.versions = dict(versions)
        self.model, self.sample = cache(_model), cache(_sample)
        self._targets: dict[str, Content] = {}
        self._sources: dict[str, tuple[str, Content]] = {}

    def of_run(self, settings: PretrainConfig | TransferConfig) -> str:
        """One digest of all that a run reads, but for an encoder that the study itself makes."""
        layer = settings.shape().get("encoder")  # whose name covers its code, if it is a user's
        if isinstance(settings, PretrainConfig):
            content, name = self.source(settings)[1], settings.architecture
            return value_digest([content, layer, name and self.model(name, settings.keep_weights)])
        is_given = settings.model not in (*BASELINES, FUTURE_ENCODER)
        model = is_given and self.model(settings.model, settings.uses_checkpoint)
        return value_digest([self.data(settings), layer, model])

    def data(self, settings: TransferConfig) -> Content:
        if settings.task_spec.data_format is LANGUAGE:
            named = settings.data != OWN_SOURCE and get_language(settings.data).full_identity()
            content = Content([named, data_version(), *_function_digest(settings.perturb)])
        else:
            content = self._data(settings)
        functions = [
            load_function(name).digest for name in map(vars(settings).get, FUNCTIONS) if name
        ]
        if code := [*(definition.sha256 for definition in settings.user_code.values()), *functions]:
            content = content._replace(digest=[content.digest, code])
        if settings.tokenizer not in (None, BPE):
            content = content._replace(
                digest=[content.digest, self.model(settings.tokenizer, False)]
            )
        if settings.grow_into:
            content = content._replace(
                digest=[content.digest, self.model(settings.grow_into, False)]
            )
        return content

    def _data(self, settings: TransferConfig) -> Content:
        reading = ReadOptions.of(settings), settings.num_documents
        key = repr((settings.data, settings.task_spec.name, reading))
        if key not in self._targets:
            self._targets[key] = self._read_data(settings)
        return self._targets[key]

    def _read_data(self, settings: TransferConfig) -> Content:
        data, spec, options = settings.data, settings.task_spec, ReadOptions.of(settings)
        task, documents = spec.name, settings.num_documents
        if spec.data_format is None:
            return Content([data, data_version()] if data_version() else data)
        if is_task(data):
            fits = spec.data_format is TABLE
            require(fits, f"{data} is data for the task {CLASSIFY.name}, not for {task}.")
            made, is_rescored = get_task(data), None if spec.trains else True
            return Content([DATA_VERSION, made.sha256 or data], made.helpers_sha256, is_rescored)
        with collecting_notes():
            if spec.data_format is PAIR_FILES:
                return Content(value_digest(read_pairs(data, options)[1]), reading=True)
            if data in NAMED_DATA and spec.data_format is not DOCUMENTS:
                NAMED_DATA[data].require_task(spec)
                NAMED_DATA[data].files()  # now, and not by every worker at once
                return Content(NAMED_DATA[data].sha256)
            dataset = locate_target(settings)
            assert dataset is not None
        if spec.trains and not dataset.hub:
            dataset.for_training()  # a missing split is refused now
        files = dataset.digests()
        marks = _reading_marks(settings, dataset)
        if dataset.hub or spec.data_format is DOCUMENTS:
            are_many = any(len(own) > 1 for own in files.values())
            hub = _hub_request(dataset, (options.text_column,))
            read = options.text_column, dataset.options.encoding, documents
            request = value_digest([files, hub, *read, are_many, *marks])
            return Content([request, self._version(request, dataset)], reading=True)
        digest = files if dataset.root or dataset.tables else files[UNSPLIT][0]
        marks += filter(None, [chosen_input(dataset)])
        return Content([digest, *marks] if marks else digest, reading=True)

    def _version(self, request: str, dataset: DataSource) -> str | None:
        """The commit of a Hub dataset, or the one at the last planning if it cannot be asked."""
        name, version = dataset.name, dataset.version
        if version:
            self.versions[request] = version
        require(
            version is not None or request in self.versions,
            f"{name} is streamed from the Hub, which cannot be reached. Download its text, "
            f"and put that in its place with --data {name}=PATH.",
        )
        return self.versions.get(request)

    def source(self, settings: PretrainConfig) -> tuple[str, Content]:
        """A word for it in folder names, and its digests."""
        key = repr([getattr(settings, name) for name in _SOURCE_SETTINGS])
        key += str("text_column" in settings.model_fields_set)
        if key not in self._sources:
            word, content = self._source(settings)
            if own := _function_digest(settings.perturb):
                content = content._replace(digest=[content.digest, *own])
            if settings.tokenizer:
                content = content._replace(
                    digest=[content.digest, self.model(settings.tokenizer, False)]
                )
            self._sources[key] = word, content
        return self._sources[key]

    def _source(self, settings: PretrainConfig) -> tuple[str, Content]:
        if language := language_for(settings):
            name = "language" if language.sha256 else language.name
            digest = [name, language.identity() | data_version()]
            return name, Content(digest, language.helpers_sha256)
        require(
            settings.source not in LANGUAGES,
            f"{settings.source} is a language, and a path in the working directory too. Run the "
            "study from another folder.",
        )
        if settings.perturb in HOPS:
            treebank = TransferConfig.preview(
                task=PARSE.name, data=settings.source, encoding=settings.encoding
            )
            files = self._data(treebank).digest
            return "corpus", Content([files], None, None, settings.corpus_choices())
        text = TextReader.find(settings.source, ReadOptions.of(settings))
        dataset, files = text.source, text.source.digests()
        training = files.get(UNSPLIT) or files.get("train", [])
        asked: Json = {"files": list(zip(*training, strict=True)), "column": settings.text_column}
        asked |= {"encoding": settings.encoding} if settings.encoding else {}
        asked |= {"min_length": settings.min_length} if text.has_messages else {}
        asked |= text.choices
        asked |= {"column": IDS} if holds_token_ids(dataset, settings) else {}
        request = value_digest(
            _hub_request(dataset, (IDS,) if asked["column"] == IDS else text.columns) or asked
        )
        version = self._version(request, dataset)
        return "corpus", Content([request, version], None, files, settings.corpus_choices())


def _reading_marks(settings: TransferConfig, source: DataSource) -> list[object]:
    """Return the guesses that change what is read of the same files, so that they rename a run."""
    if separator := source.options.document_separator:
        return [separator]
    if settings.task_spec.data_format is TABLE and not source.hub:
        try:
            with collecting_notes():
                splits = load_target(settings)
        except TiltError as error:  # its own run will fail, and say why
            if isinstance(error, LabelsAreScores):  # unless that run would turn to another task
                raise
            return []
        assert isinstance(splits, Splits)
        return list(splits.identity.keys() & {"unlabelled_rows"})
    return []


def _function_digest(perturb: str | None) -> list[str]:
    return [load_function(perturb).digest] if perturb and is_import_path(perturb) else []


def _hub_request(dataset: DataSource, columns: tuple[str, ...]) -> Json | None:
    split = dataset.options.source_split
    return dataset.hub.request() | {"split": split, "columns": columns} if dataset.hub else None


def _model(name: str, with_weights: bool) -> object:
    """Of a checkpoint's config and tokenizer, and perhaps its weights."""
    from tilt_hf.hub.pull import checkpoint_files, locate_checkpoint
    from tilt_hf.training.bodies.loading import newest_checkpoint

    if name == ELMO:
        return name
    if is_import_path(name):
        return register_class(name)
    with collecting_notes():
        folder = newest_checkpoint(locate_checkpoint(name, weights=with_weights))
    files = checkpoint_files(folder, weights=with_weights)
    return [file_digest(path) for path in files]


def _sample(data: str, options: ReadOptions) -> list[str]:
    """Some training inputs of a classification target. Every run on it has them."""
    if is_task(data):
        return [row["input"] for row in NilmExamples(data).rows("train", 0, 200)]
    with collecting_notes():
        source = TokenIdDecoder(None).with_text(labelled_data(data, options))
        reader = LabelledReader.of(source, nilm_task_for(data))
        store = Store(reader, streamed=None, inspect=reader.inspect)
    return [row.seen() for row in in_fixed_order(store, LabelledText.content)["train"][:200]]
