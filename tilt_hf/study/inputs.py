"""Computes the hashes (digests) of the data, models and code that a study's runs read.

They go into the runs' folder names. They depend only on content, so moving or renaming a file does
not rename any run.
"""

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
    """The hashes that identify one pretraining dataset, or the data of one target task.

    Attributes:
        digest: A JSON value that changes whenever the data does.
        helpers: The digest of the modules that a user's class imports.
        reading: None, unless older releases read or scored this input differently. It is then a
            corpus's file hashes, or True for a user's target data or a task that trains nothing.
        choices: For a corpus, the settings that decide how it is read.
    """

    digest: object
    helpers: str | None = None
    reading: object = None
    choices: Values | None = None


class InputDigests:
    """Computes the digest of each input once, and remembers it.

    Args:
        versions: The commit of each Hub dataset when the study was last planned.
    """

    def __init__(self, versions: dict[str, str]) -> None:
        self.versions = dict(versions)
        self.model = cache(_model_digest)
        self.sample = cache(_sample_inputs)
        self._targets: dict[str, Content] = {}
        self._sources: dict[str, tuple[str, Content]] = {}

    def of_run(self, settings: PretrainConfig | TransferConfig) -> str:
        """Return one hash of the data, code and models that a run reads.

        Weights that the study itself pretrains are left out.
        """
        # The name of a user's layer includes a digest of its code.
        layer = settings.shape().get("encoder")
        if isinstance(settings, PretrainConfig):
            content = self.source(settings)[1]
            name = settings.architecture
            return value_digest([content, layer, name and self.model(name, settings.keep_weights)])
        is_given = settings.model not in (*BASELINES, FUTURE_ENCODER)
        model = is_given and self.model(settings.model, settings.uses_checkpoint)
        return value_digest([self.data(settings), layer, model])

    def data(self, settings: TransferConfig) -> Content:
        """Return the hashes of a target task's data, and of any code and tokenizer that it uses."""
        if settings.task_spec.data_format is LANGUAGE:
            language_identity = (
                settings.data != OWN_SOURCE and get_language(settings.data).full_identity()
            )
            content = Content(
                [language_identity, data_version(), *_function_digest(settings.perturb)]
            )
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
        data = settings.data
        spec = settings.task_spec
        options = ReadOptions.of(settings)
        task = spec.name
        documents = settings.num_documents
        if spec.data_format is None:
            return Content([data, data_version()] if data_version() else data)
        if is_task(data):
            fits = spec.data_format is TABLE
            require(
                fits,
                f"{data} is data for the task {CLASSIFY.name}, but this target has the task "
                f"{task}. Set task: {CLASSIFY.name}, or choose other data.",
            )
            nilm_task = get_task(data)
            is_rescored = None if spec.trains else True
            return Content(
                [DATA_VERSION, nilm_task.sha256 or data], nilm_task.helpers_sha256, is_rescored
            )
        with collecting_notes():
            if spec.data_format is PAIR_FILES:
                return Content(value_digest(read_pairs(data, options)[1]), reading=True)
            if data in NAMED_DATA and spec.data_format is not DOCUMENTS:
                NAMED_DATA[data].require_task(spec)
                NAMED_DATA[data].files()  # Download it now, and not in every worker at once.
                return Content(NAMED_DATA[data].sha256)
            dataset = locate_target(settings)
            assert dataset is not None
        if spec.trains and not dataset.hub:
            dataset.for_training()  # This raises an error now if a split is missing.
        files = dataset.digests()
        marks = _reading_marks(settings, dataset)
        if dataset.hub or spec.data_format is DOCUMENTS:
            has_several_files = any(len(split_files) > 1 for split_files in files.values())
            hub = _hub_request(dataset, (options.text_column,))
            read_settings = options.text_column, dataset.options.encoding, documents
            request = value_digest([files, hub, *read_settings, has_several_files, *marks])
            return Content([request, self._version(request, dataset)], reading=True)
        digest = files if dataset.root or dataset.tables else files[UNSPLIT][0]
        marks += filter(None, [chosen_input(dataset)])
        return Content([digest, *marks] if marks else digest, reading=True)

    def _version(self, request: str, dataset: DataSource) -> str | None:
        """Return a Hub dataset's commit, or the last recorded one if the Hub cannot be reached."""
        name = dataset.name
        version = dataset.version
        if version:
            self.versions[request] = version
        require(
            version is not None or request in self.versions,
            f"{name} is streamed from the Hub, which cannot be reached. Download its text, and "
            f"pass --data {name}=PATH to use the local copy.",
        )
        return self.versions.get(request)

    def source(self, settings: PretrainConfig) -> tuple[str, Content]:
        """Return a short name for the pretraining data, to use in folder names, and its hashes."""
        key = repr([getattr(settings, name) for name in _SOURCE_SETTINGS])
        key += str("text_column" in settings.model_fields_set)
        if key not in self._sources:
            short_name, content = self._source(settings)
            if function_digest := _function_digest(settings.perturb):
                content = content._replace(digest=[content.digest, *function_digest])
            if settings.tokenizer:
                content = content._replace(
                    digest=[content.digest, self.model(settings.tokenizer, False)]
                )
            self._sources[key] = short_name, content
        return self._sources[key]

    def _source(self, settings: PretrainConfig) -> tuple[str, Content]:
        if language := language_for(settings):
            name = "language" if language.sha256 else language.name
            digest = [name, language.identity() | data_version()]
            return name, Content(digest, language.helpers_sha256)
        require(
            settings.source not in LANGUAGES,
            f"The source {settings.source} is ambiguous: it is the name of a language, and also "
            "of a path in the working directory. Run the study from another directory.",
        )
        if settings.perturb in HOPS:
            treebank = TransferConfig.preview(
                task=PARSE.name, data=settings.source, encoding=settings.encoding
            )
            files = self._data(treebank).digest
            return "corpus", Content([files], None, None, settings.corpus_choices())
        text = TextReader.find(settings.source, ReadOptions.of(settings))
        dataset = text.source
        files = text.source.digests()
        training = files.get(UNSPLIT) or files.get("train", [])
        local_request: Json = {
            "files": list(zip(*training, strict=True)),
            "column": settings.text_column,
        }
        local_request |= {"encoding": settings.encoding} if settings.encoding else {}
        local_request |= {"min_length": settings.min_length} if text.has_messages else {}
        local_request |= text.choices
        local_request |= {"column": IDS} if holds_token_ids(dataset, settings) else {}
        request = value_digest(
            _hub_request(dataset, (IDS,) if local_request["column"] == IDS else text.columns)
            or local_request
        )
        version = self._version(request, dataset)
        return "corpus", Content([request, version], None, files, settings.corpus_choices())


def _reading_marks(settings: TransferConfig, source: DataSource) -> list[object]:
    """Return the choices that tilt_hf makes by itself about which examples to read from files.

    They are added to the data's hash, so that a finished run is not reused if one of them changes.
    """
    if separator := source.options.document_separator:
        return [separator]
    if settings.task_spec.data_format is TABLE and not source.hub:
        try:
            with collecting_notes():
                splits = load_target(settings)
        except TiltError as error:  # The run itself will fail later, and report the error.
            # That run would not fail, but silently switch to another task.
            if isinstance(error, LabelsAreScores):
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


def _model_digest(name: str, with_weights: bool) -> object:
    """Return the digests of a model's config and tokenizer files, and optionally its weights."""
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


def _sample_inputs(data: str, options: ReadOptions) -> list[str]:
    """Return the first 200 training inputs of a classification target, in a fixed order."""
    if is_task(data):
        return [row["input"] for row in NilmExamples(data).rows("train", 0, 200)]
    with collecting_notes():
        source = TokenIdDecoder(None).with_text(labelled_data(data, options))
        reader = LabelledReader.of(source, nilm_task_for(data))
        store = Store(reader, streamed=None, inspect=reader.inspect)
    return [row.seen() for row in in_fixed_order(store, LabelledText.content)["train"][:200]]
