"""This module declares the settings of a pretraining run."""

from collections.abc import Mapping
from numbers import Integral
from os import PathLike
from typing import TYPE_CHECKING, Annotated, ClassVar, Unpack

from pydantic import Field

from tilt_hf.config.data_options import DATA_FILES, DataOptions
from tilt_hf.config.fields import setting
from tilt_hf.config.keywords import PretrainKeywords
from tilt_hf.config.perturbations import PERTURB_HELP, WINDOW_HELP, check_perturbation
from tilt_hf.config.presets import (
    PRESETS,
    SEQUENCE_TASK_NAMES,
    SOURCE_RECIPES,
    SOURCE_VOCAB_SIZES,
    Values,
)
from tilt_hf.config.run import (
    ENCODING_HELP,
    SAMPLE_BY_HELP,
    SAMPLES,
    SWITCHES_HELP,
    RunConfig,
    with_data_settings,
)
from tilt_hf.errors import require
from tilt_hf.models.encoders import TRANSFORMER
from tilt_hf.user_code import import_path

if TYPE_CHECKING:
    from tilt_hf.config.keywords import DatasetLike

USUAL_LENGTHS = {"min_length": 6, "max_length": 60}  # These limit a corpus's sentences, in words.
TOKENIZATIONS = ("auto", "moses", "mecab", "given")
LANGUAGE_SHAPING = (
    "lengths",
    "zipf_exponent",
    "open_probability",
    "max_depth",
    "successors",
    "pack_length",
    "switches",
    "language_options",
)


def takes_options(source: str) -> bool:
    """Return whether `source` names an artificial language that may have settings of its own."""
    return ":" in source or source in SEQUENCE_TASK_NAMES


class CorpusOptions(DataOptions):
    """These settings say how a corpus of real text is read and split into sentences."""

    group_title: ClassVar = "Reading a corpus of real text"

    # A run's identity covers the source that results from these settings, and not their values.
    min_length: int | None = setting(
        "The minimum length of a sentence, in words. The default for a corpus is 6.",
        None,
        ge=1,
        identity=False,
    )
    max_length: int | None = setting(
        "The maximum length of a sentence, in words. The default for a corpus is 60.",
        None,
        ge=1,
        le=10_000,
        identity=False,
    )
    split_long: bool = setting(
        "Cut sentences that are longer than max_length into pieces, instead of dropping them.",
        False,
        identity=False,
    )
    tokenization: str = setting(
        "How a corpus is split into sentences and words. moses and mecab (for Japanese) split "
        "running text. given takes each line as a sentence, with spaces between its words. auto "
        "chooses for you.",
        "auto",
        choices=TOKENIZATIONS,
        identity=False,
    )
    language: str | None = setting(
        "The code of the corpus's language, which selects the rules of the Moses tokenizer. The "
        "default is the language of a named corpus, or else en.",
        None,
        identity=False,
    )
    text_column: str = setting(
        "The column that holds the text, in a table or a Hub dataset.", "text", identity=False
    )
    encoding: str | None = setting(ENCODING_HELP, None, identity=False)
    sample_by: str | None = setting(SAMPLE_BY_HELP, None, choices=SAMPLES, identity=False)
    num_sentences: int | None = setting(
        "The maximum number of sentences of a corpus to train on. The default is as many as the "
        "run needs, but at least 50,000 from a file.",
        None,
        ge=2,
        identity=False,
    )
    whole_corpus: bool = setting(
        "Tokenize the whole of a corpus file and build the vocabulary from all of it, even if "
        "the run needs only a part.",
        False,
        identity=False,
    )
    source_config: str | None = setting(
        "The config to load, when the source is a Hub dataset.", None, identity=False
    )
    source_split: str = setting(
        "The split to train on, when the source is a Hub dataset.", "train", identity=False
    )
    source_revision: str | None = setting(
        "The branch, tag or commit to load, when the source is a Hub dataset.", None, identity=False
    )

    def corpus_choices(self) -> Values:
        """Return the settings for reading a corpus that differ from their defaults.

        `whole_corpus` and the settings that name files, such as `train_file`, are left out.
        """
        defaults = CorpusOptions.defaults() | USUAL_LENGTHS
        names = defaults.keys() - {*DATA_FILES, "whole_corpus"}
        return {
            name: value
            for name, value in self
            if name in names and value not in (None, defaults[name])
        }


class PretrainConfig(CorpusOptions, RunConfig):
    """A `PretrainConfig` holds all the settings of a pretraining run.

    It checks the settings when it is created, and fills in the missing ones from the preset. It
    cannot be changed afterwards, but `model_copy(update=...)` returns a changed copy.

    Args:
        source: The language or corpus to pretrain on.
        output_dir: The run folder. It is required.
        **settings: Any other setting that `pretrain` takes. A value of None counts as not given.

    Raises:
        TiltError: If a setting is unknown, has an invalid value, or conflicts with another.

    Examples:
        >>> from tilt_hf import PretrainConfig
        >>> config = PretrainConfig(source="zipf", output_dir="runs/zipf", preset="tiny")
        >>> config.hidden_size
        64
    """

    group_title: ClassVar = "Source and objective"
    kind: ClassVar = "pretrain"

    # A source enters a run's identity by what it resolves to, not by how it was named.
    source: str = setting(
        "The data to pretrain on: a language or corpus from `tilt-hf list`, a mixture of "
        "languages, a grammar file, your own language as FILE.py:CLASS, a Hub dataset, or a path.",
        "zipf_nesting_dependency",
        identity=False,
    )
    vocab_size: int = setting(
        "The number of words in the source's vocabulary, not counting special tokens.",
        ge=1,
        le=10**7,
    )
    lengths: str | None = setting(
        "The sentence lengths of a made-up language: wikipedia for the lengths of Wikipedia's "
        "sentences, one length such as 12, a range such as 8-20, or LENGTH:COUNT pairs such as "
        "8:3,12:1.",
        None,
        identity=False,
    )
    lengths_from: str | None = setting(
        "A corpus whose sentence lengths the made-up language should copy.", None, identity=False
    )
    zipf_exponent: float = setting(
        "The exponent of the Zipf distribution from which a made-up language draws its words.",
        1.0,
        identity=False,
    )
    open_probability: float = setting(
        "The probability that a nesting language opens a new pair of brackets instead of closing "
        "one.",
        0.4,
        identity=False,
    )
    max_depth: int | None = setting(
        "The maximum number of brackets that a nesting language has open at once, or the maximum "
        "depth of a grammar's derivations.",
        None,
        identity=False,
    )
    successors: int | None = setting(
        "The number of words that can follow each word in the language markov. The default is 16.",
        None,
        identity=False,
    )
    pack_length: int | None = setting(
        "Pack the sentences of a made-up language into rows of this many tokens.",
        None,
        identity=False,
    )
    switches: str | None = setting(SWITCHES_HELP, None, identity=False)
    held_out_words: int = setting(
        "The number of extra words of a made-up language that get embeddings but never occur in "
        "training. They let you test the model on unseen words.",
        0,
        ge=0,
    )
    language_options: tuple[str, ...] | None = setting(
        "Options that the made-up language itself declares, each as NAME=VALUE. On the command "
        "line, --NAME VALUE works too.",
        None,
        identity=False,
    )
    data_seed: int = setting(
        "The seed of the source's sentences. The default is the value of seed.", ge=0
    )

    perturb: str | None = setting(PERTURB_HELP, None)
    window: int | None = setting(WINDOW_HELP, None, ge=1, le=10_000)

    architecture: str | None = setting(
        "An architecture to pretrain instead of a built-in encoder: a Hub id, a folder, elmo, or "
        "your own model as FILE.py:CLASS. It starts from random weights, unless you set "
        "keep_weights.",
        None,
        identity=False,
    )
    tokenizer: str | None = setting(
        "The Hub id or folder of the tokenizer to use. The default is the architecture's "
        "tokenizer, or else one token for each word.",
        None,
        identity=False,
    )
    new_tokenizer: bool = setting(
        "Train a new tokenizer on the source, of the same kind as the architecture's tokenizer "
        "and with vocab_size tokens.",
        False,
    )
    word_tokenizer: bool = setting(
        "Give the architecture a tokenizer with one token for each word of the source. A warm "
        "start should use this.",
        False,
    )
    sinusoidal_positions: bool = setting(
        "Replace the architecture's learned position embeddings with fixed sinusoids that only "
        "the first layer sees. This is on by default for the source copying.",
        False,
    )
    keep_weights: bool = setting(
        "Continue training from the weights of the checkpoint given as architecture, instead of "
        "from random weights.",
        False,
    )
    objective: str | None = setting(
        "The pretraining objective: causal (clm), masked (mlm) or ELMo's bidirectional (bilm) "
        "language modelling. The default is the architecture's own objective, or else clm.",
        None,
        choices=("clm", "mlm", "bilm"),
    )
    mlm_probability: float = setting(
        "The fraction of tokens that masked language modelling predicts.", 0.15, ge=0.001, le=1
    )
    mask_replace_prob: float = setting(
        "The fraction of the predicted tokens that masked language modelling replaces with the "
        "mask token.",
        0.8,
        ge=0,
        le=1,
    )
    random_replace_prob: float = setting(
        "The fraction of the predicted tokens that masked language modelling replaces with a "
        "random token.",
        0.1,
        ge=0,
        le=1,
    )

    max_steps: int = setting("The number of training steps.", ge=1)
    eval_steps: int = setting("The number of steps between validations.", 500, ge=1, identity=False)
    keep_steps: tuple[Annotated[int, Field(ge=1)], ...] | None = setting(
        "The steps at which to keep a copy of the model, in the subfolders step-N of the run "
        "folder.",
        None,
    )
    stop_accuracy: float | None = setting(
        "Stop at the first validation that reaches this accuracy, from 0 to 1. The source must "
        "be a task with answers, such as mqar.",
        None,
        ge=0,
        le=1,
    )
    validation_sentences: int = setting("The number of sentences to validate on.", 2000, ge=1)

    if TYPE_CHECKING:
        learning_rate: float

        def __init__(
            self,
            *,
            source: str | PathLike[str] | type | DatasetLike | None = None,
            output_dir: str | PathLike[str] | None = None,
            **settings: Unpack[PretrainKeywords],
        ) -> None: ...

    @classmethod
    def _as_declared(cls, given: Values, objects: Mapping[str, object]) -> Values:
        """Convert `source` and `lengths` from Python values to the strings that their flags take.

        `lengths` may be a number or a mapping from length to count, as for `load_artlang`. If
        `source` is a class or a generated task such as `mqar`, unknown keywords are passed on to it
        in `language_options`.
        """
        given["source"] = import_path(given.get("source"))
        given = with_data_settings(given, "source")
        if takes_options(str(given["source"])):
            unknown = sorted(given.keys() - cls.model_fields.keys())
            options = [f"{name}={given.pop(name)}" for name in unknown]
            given["language_options"] = [*(given.get("language_options") or ()), *options] or None
        lengths = given.get("lengths")
        if isinstance(lengths, Mapping):
            given["lengths"] = ",".join(f"{length}:{count}" for length, count in lengths.items())
        elif isinstance(lengths, Integral):
            given["lengths"] = str(lengths)
        return given

    def _preset_layers(self) -> list[Values]:
        preset = PRESETS[self.preset]
        recipe = {"data_seed": self.seed} | preset["training"] | preset["pretrain"]
        recipe["vocab_size"] = SOURCE_VOCAB_SIZES.get(self.source, recipe["vocab_size"])
        source_recipe = SOURCE_RECIPES.get(self.source, {})
        if self.architecture is None:
            return [
                recipe,
                source_recipe,
                {"encoder": TRANSFORMER.name, "objective": "clm"},
                preset["shape"],
            ]
        if source_recipe or (self.source in SEQUENCE_TASK_NAMES and not self.keep_weights):
            source_recipe = source_recipe | {"word_tokenizer": not self.tokenizer}
        if self.architecture.startswith("<Tilt"):  # It is a built-in encoder, given as an object.
            return [recipe, source_recipe]
        # Many Hub architectures are post-norm, which diverges at a higher learning rate.
        return [recipe, {"learning_rate": min(recipe["learning_rate"], 5e-4)}, source_recipe]

    def identifying_values(self) -> Values:
        """Return the settings that are compared to decide whether two runs are the same.

        If `stop_accuracy` is set they include `eval_steps`, because training can then stop at any
        evaluation.
        """
        extra = {"eval_steps": self.eval_steps} if self.stop_accuracy else {}
        return super().identifying_values() | extra

    def _check(self) -> None:
        super()._check()
        check_perturbation(self.perturb, self.window)
        enabled = [
            name
            for name in ("new_tokenizer", "word_tokenizer", "keep_weights")
            if getattr(self, name)
        ]
        require(
            not (self.tokenizer and (self.new_tokenizer or self.word_tokenizer)),
            "Give only one of tokenizer, new_tokenizer and word_tokenizer.",
        )
        if self.architecture is None:
            require(
                not (enabled or self.objective == "bilm"),
                "new_tokenizer, word_tokenizer, keep_weights and the objective bilm need an "
                "architecture. Give a Hub id or a folder as architecture, or leave them out.",
            )
        else:
            require(self.encoder is None, "Give encoder or architecture, not both.")
            require(
                not (self.keep_weights and (len(enabled) > 1 or self.shape())),
                "keep_weights keeps the checkpoint's shape and tokenizer too. Leave out "
                "new_tokenizer, word_tokenizer, and settings of the shape such as hidden_size.",
            )
            require(
                not (self.keep_weights and self.sinusoidal_positions),
                "keep_weights keeps the checkpoint's position embeddings, so it cannot be "
                "combined with sinusoidal_positions. Leave one of them out.",
            )
            require(len(enabled) < 2, "Give new_tokenizer or word_tokenizer, not both.")
        require(
            all(step < self.max_steps for step in self.keep_steps or ()),
            f"keep_steps must be below max_steps, which is {self.max_steps:,}.",
        )
        require(
            not (self.stop_accuracy and self.keep_steps),
            "A run with stop_accuracy may end before its keep_steps, so give only one of them.",
        )
        require(not (self.lengths and self.lengths_from), "Give lengths or lengths_from, not both.")
        require(
            self.mask_replace_prob + self.random_replace_prob <= 1,
            "mask_replace_prob and random_replace_prob must add up to 1 or less.",
        )
