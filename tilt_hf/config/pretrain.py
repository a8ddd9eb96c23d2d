"""The settings of a pretraining run."""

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

USUAL_LENGTHS = {"min_length": 6, "max_length": 60}  # in words, of the sentences of a corpus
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
    """Return whether a source is a language that may declare options of its own."""
    return ":" in source or source in SEQUENCE_TASK_NAMES


class CorpusOptions(DataOptions):
    """Reading a natural corpus"""

    # These enter a run's identity through the source that they give.
    min_length: int | None = setting("shortest sentence (default: 6)", None, ge=1, identity=False)
    max_length: int | None = setting(
        "longest sentence (default: 60)", None, ge=1, le=10_000, identity=False
    )
    split_long: bool = setting(
        "cut longer ones in pieces, instead of dropping them", False, identity=False
    )
    tokenization: str = setting(
        "given takes a line as a sentence, with spaces between its words",
        "auto",
        choices=TOKENIZATIONS,
        identity=False,
    )
    language: str | None = setting(
        "whose Moses rules to use (default: the source's, or en)", None, identity=False
    )
    text_column: str = setting("the column that holds the text", "text", identity=False)
    encoding: str | None = setting(ENCODING_HELP, None, identity=False)
    sample_by: str | None = setting(SAMPLE_BY_HELP, None, choices=SAMPLES, identity=False)
    num_sentences: int | None = setting(
        "train on only so many (default: what the run needs, but at least 50,000 of a file)",
        None,
        ge=2,
        identity=False,
    )
    whole_corpus: bool = setting(
        "tokenize all of a file, and take the vocabulary from all of it", False, identity=False
    )
    source_config: str | None = setting("config of a Hub dataset", None, identity=False)
    source_split: str = setting("split of a Hub dataset to train on", "train", identity=False)
    source_revision: str | None = setting(
        "branch, tag or commit of a Hub dataset", None, identity=False
    )

    def corpus_choices(self) -> Values:
        """Return those of these settings that are not at their defaults, and name no file."""
        usual = CorpusOptions.defaults() | USUAL_LENGTHS
        usual = {name: usual[name] for name in usual.keys() - {*DATA_FILES, "whole_corpus"}}
        return {name: v for name, v in self if name in usual and v not in (None, usual[name])}


class PretrainConfig(CorpusOptions, RunConfig):
    """A pretraining run. It takes the keywords of `pretrain`, and fills in the rest at once."""

    group_title: ClassVar = "Source and objective"
    kind: ClassVar = "pretrain"

    # A source enters a run's identity by what it resolves to, not by how it was named.
    source: str = setting(
        "a name from `tilt-hf list`, a mixture, a grammar, a class, a Hub dataset or a path",
        "zipf_nesting_dependency",
        identity=False,
    )
    vocab_size: int = setting("words of the source, without special tokens", ge=1, le=10**7)
    lengths: str | None = setting(
        "a language's lengths: wikipedia, 12, 8-20, or counts as in 8:3,12:1", None, identity=False
    )
    lengths_from: str | None = setting(
        "take a language's lengths from this corpus", None, identity=False
    )
    zipf_exponent: float = setting("a language's Zipf exponent", 1.0, identity=False)
    open_probability: float = setting("that a nesting language opens a pair", 0.4, identity=False)
    max_depth: int | None = setting(
        "most pairs open at once, or a grammar's depth", None, identity=False
    )
    successors: int | None = setting("of each word of markov (default: 16)", None, identity=False)
    pack_length: int | None = setting(
        "pack a language into rows of this length", None, identity=False
    )
    switches: str | None = setting(SWITCHES_HELP, None, identity=False)
    held_out_words: int = setting(
        "more words of the language, which get embeddings and never occur in training", 0, ge=0
    )
    language_options: tuple[str, ...] | None = setting(
        "NAME=VALUE of the options that the language declares; --NAME VALUE works too",
        None,
        identity=False,
    )
    data_seed: int = setting("seed of the sentences (default: the run's seed)", ge=0)

    perturb: str | None = setting(PERTURB_HELP, None)
    window: int | None = setting(WINDOW_HELP, None, ge=1, le=10_000)

    architecture: str | None = setting(
        "instead of encoder: a Hub id, a folder, elmo or FILE.py:CLASS, from random weights",
        None,
        identity=False,
    )
    tokenizer: str | None = setting(
        "a Hub id or a folder (default: the architecture's, or else one token for each word)",
        None,
        identity=False,
    )
    new_tokenizer: bool = setting("train its kind of tokenizer anew, with vocab_size pieces", False)
    word_tokenizer: bool = setting("give it one token for each word, as a warm start should", False)
    sinusoidal_positions: bool = setting(
        "fix learned positions at sinusoids, for the first layer alone (default: for copying)",
        False,
    )
    keep_weights: bool = setting("go on from that checkpoint's weights", False)
    objective: str | None = setting(
        "causal, masked or ELMo's language modelling (default: clm, or the architecture's own)",
        None,
        choices=("clm", "mlm", "bilm"),
    )
    mlm_probability: float = setting("share of tokens that mlm predicts", 0.15, ge=0.001, le=1)
    mask_replace_prob: float = setting("share of those that is masked", 0.8, ge=0, le=1)
    random_replace_prob: float = setting("share of those that is random", 0.1, ge=0, le=1)

    max_steps: int = setting("updates to make", ge=1)
    eval_steps: int = setting("steps between validations", 500, ge=1, identity=False)
    keep_steps: tuple[Annotated[int, Field(ge=1)], ...] | None = setting(
        "also keep the model of these steps", None
    )
    stop_accuracy: float | None = setting(
        "stop at the first validation with this accuracy, on a task with answers", None, ge=0, le=1
    )
    validation_sentences: int = setting("sentences to validate on", 2000, ge=1)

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
        """`lengths` may also be a number, or counts by length, as for `load_artlang`.

        With a class or a sequence task as the source, an unknown name is one of its options.
        """
        given["source"] = import_path(given.get("source"))
        given = with_data_settings(given, "source")
        if takes_options(str(given["source"])):
            unknown = sorted(given.keys() - cls.model_fields.keys())
            own = [f"{name}={given.pop(name)}" for name in unknown]
            given["language_options"] = [*(given.get("language_options") or ()), *own] or None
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
        own = SOURCE_RECIPES.get(self.source, {})
        if self.architecture is None:
            return [recipe, own, {"encoder": TRANSFORMER.name, "objective": "clm"}, preset["shape"]]
        if own or (self.source in SEQUENCE_TASK_NAMES and not self.keep_weights):
            own = own | {"word_tokenizer": not self.tokenizer}
        if self.architecture.startswith("<Tilt"):  # a config or a model of one of our encoders
            return [recipe, own]
        # Many Hub architectures are post-norm, which diverges at a higher rate.
        return [recipe, {"learning_rate": min(recipe["learning_rate"], 5e-4)}, own]

    def identifying_values(self) -> Values:
        """With `stop_accuracy`, the steps between validations decide where the run ends."""
        extra = {"eval_steps": self.eval_steps} if self.stop_accuracy else {}
        return super().identifying_values() | extra

    def _check(self) -> None:
        super()._check()
        check_perturbation(self.perturb, self.window)
        starts = [
            n for n in ("new_tokenizer", "word_tokenizer", "keep_weights") if getattr(self, n)
        ]
        require(
            not (self.tokenizer and (self.new_tokenizer or self.word_tokenizer)),
            "Give only one of tokenizer, new_tokenizer and word_tokenizer.",
        )
        if self.architecture is None:
            require(
                not (starts or self.objective == "bilm"),
                "new_tokenizer, word_tokenizer, keep_weights and the objective bilm need an "
                "architecture.",
            )
        else:
            require(self.encoder is None, "Give encoder or architecture, not both.")
            require(
                not (self.keep_weights and (len(starts) > 1 or self.shape())),
                "keep_weights keeps the checkpoint's shape and tokenizer too, so leave them out.",
            )
            require(
                not (self.keep_weights and self.sinusoidal_positions),
                "keep_weights keeps the checkpoint's positions, so they cannot be sinusoids.",
            )
            require(len(starts) < 2, "Give new_tokenizer or word_tokenizer, not both.")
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
