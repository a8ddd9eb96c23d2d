"""This module declares the settings that only some tasks take.

Each task has one class here with all of its settings, and names it in `TaskSpec.options`.
"""

from typing import ClassVar

from tilt_hf.config.fields import Options, setting
from tilt_hf.config.perturbations import PERTURB_HELP, WINDOW_HELP
from tilt_hf.config.run import SAMPLE_BY_HELP, SAMPLES, SWITCHES_HELP


class TextOptions(Options):
    """This setting says how a text file is divided into documents."""

    group_title: ClassVar = "Reading text (task lm)"

    sample_by: str | None = setting(SAMPLE_BY_HELP, None, choices=SAMPLES, identity=False)


class WordOptions(TextOptions):
    """These settings say how text is split into sentences and words."""

    group_title: ClassVar = "Splitting text into words (task lm without a tokenizer)"

    tokenization: str | None = setting(
        "The tool that splits running text into sentences and words: moses, or mecab for "
        "Japanese. By default each line is a sentence, with spaces between its words.",
        None,
        choices=("moses", "mecab"),
    )
    language: str = setting(
        "The code of the text's language, which selects the rules when tokenization is moses.", "en"
    )


class TokenizerOptions(Options):
    """This setting chooses the tokenizer for the downstream task's data."""

    group_title: ClassVar = "The tokenizer (tasks lm and classify, and tasks that only score)"

    tokenizer: str | None = setting(
        "The Hub id or folder of a tokenizer, or bpe to train a new one on the data. With a "
        "tokenizer, the task lm reads whole documents instead of sentences.",
        None,
        identity=False,
    )


class ScoreOptions(TokenizerOptions):
    """This setting limits how many examples are scored."""

    group_title: ClassVar = "The number of examples (task lm, and tasks that only score)"

    num_examples: int | None = setting(
        "The maximum number of examples to score in each split, or in each paradigm (group) of "
        "minimal pairs.",
        None,
        ge=1,
    )


class DocumentOptions(TextOptions, ScoreOptions):
    """These settings say how many documents are read, and how they are packed into sequences."""

    group_title: ClassVar = "Reading whole documents (task lm with a tokenizer)"

    pack_length: int | None = setting(
        "The context length: documents are packed into rows of this many tokens.", None, ge=2
    )
    num_documents: int | None = setting(
        "The maximum number of documents to train on, or to score when the data is scored whole. "
        "The default is all the documents of a file, or 100,000 of a Hub dataset.",
        None,
        ge=3,
    )


class EmbeddingOptions(Options):
    """This setting decides whether a model keeps its pretrained embeddings."""

    group_title: ClassVar = "Embeddings (task classify, and lm with a tokenizer)"

    fresh_embeddings: bool = setting(
        "Train new embeddings even when the tokenizer is the model's own, so that its pretrained "
        "embeddings could be kept.",
        False,
    )


class PackedOptions(DocumentOptions, EmbeddingOptions):
    """These settings are for training on documents that are joined and cut to a fixed length."""

    group_title: ClassVar = "Training on whole documents (task lm with a tokenizer)"

    train_tokens: int | None = setting(
        "The maximum number of tokens of the training documents to train on.", None, ge=2
    )
    count_cache: bool = setting(
        "Also report the loss when the model's predictions are mixed with n-gram counts from the "
        "current context. The mixing weights are fitted on the validation split.",
        False,
    )


class HeldOutOptions(Options):
    """This setting chooses whether to score all the data, or only what training would hold out."""

    group_title: ClassVar = "What to score (tasks lm_score and prompt)"

    held_out: bool = setting(
        "Score only the part of the data that a training run would hold out, instead of all of it.",
        False,
        identity=False,
    )


class TextScoreOptions(DocumentOptions, HeldOutOptions):
    """These are the settings of the task `lm_score`, which scores a text without any training."""


class TableOptions(Options):
    """These settings name the input columns of a labelled table."""

    group_title: ClassVar = "Columns of a labelled table (tasks classify, regress and prompt)"

    text_pair_column: str | None = setting(
        "The column that holds the second text, when each example is a pair of texts.",
        None,
        identity=False,
    )
    input_column: str | None = setting(
        "The column that the built-in encoders classify. The default is the column input, if it "
        "holds each text without its question as in NILM, and otherwise text_column.",
        None,
        identity=False,
    )


class LabelOptions(TableOptions):
    """This setting chooses which labels count as classes."""

    group_title: ClassVar = "Classes (tasks classify and prompt)"

    classes: tuple[str, ...] | None = setting(
        "The labels to use as classes. Rows with any other label are left out. By default every "
        "label is a class.",
        None,
        identity=False,
    )


class RegressOptions(TableOptions, TokenizerOptions, EmbeddingOptions):
    """These settings apply when a model trains on a labelled table."""

    group_title: ClassVar = "Training on a labelled table (tasks classify and regress)"

    train_size: int | None = setting(
        "Train on a sample of this many examples. For classification, the sample is balanced "
        "across the classes.",
        None,
        ge=1,
    )
    max_length: int | None = setting("Truncate each text to this many tokens.", None, ge=3)
    lora: bool = setting(
        "Train a LoRA adapter instead of the whole model, and save only that adapter.", False
    )
    metric_for_best_model: str | None = setting(
        "The validation metric that selects the best weights and learning rate, such as f1 or "
        "matthews_correlation. The default is accuracy for classification and spearmanr for "
        "regression.",
        None,
    )


class ClassifyOptions(LabelOptions, RegressOptions):
    """These are the settings of the task `classify`."""


class PromptOptions(LabelOptions, ScoreOptions, HeldOutOptions):
    """These settings apply when a model answers questions from a prompt."""

    group_title: ClassVar = "Prompts (task prompt)"

    shots: int = setting(
        "The number of solved examples to put in each prompt, before the question.", 0, ge=0
    )


class PairOptions(ScoreOptions):
    """These settings say how to read a file of grammatical and ungrammatical sentence pairs."""

    group_title: ClassVar = "Minimal pairs (task pairs)"

    good_column: str | None = setting(
        "The column that holds the grammatical sentence of each minimal pair.", None, identity=False
    )
    bad_column: str | None = setting(
        "The column that holds the ungrammatical sentence of each minimal pair.",
        None,
        identity=False,
    )
    paradigm_column: str | None = setting(
        "The column that names the paradigm (group) of each minimal pair. Each paradigm gets its "
        "own score.",
        None,
        identity=False,
    )
    pair_order: str | None = setting(
        "Whether the grammatical (good) or the ungrammatical (bad) sentence comes first in a "
        "text file of minimal pairs.",
        None,
        choices=("good_first", "bad_first"),
        identity=False,
    )
    known_words_only: bool = setting(
        "Leave out the minimal pairs that contain a word which is unknown to the model's "
        "tokenizer.",
        False,
        identity=False,
    )


class SourceOptions(ScoreOptions):
    """These settings configure the artificial language that a model is evaluated on.

    A setting that is not given keeps the value that the model was pretrained with.
    """

    group_title: ClassVar = "A made-up language as the data (tasks lm, pairs and answers)"

    lengths: str | None = setting(
        "The sentence lengths of the made-up language to score on: wikipedia, one length such as "
        "12, a range such as 8-20, or LENGTH:COUNT pairs such as 8:3,12:1. The default is the "
        "value used in pretraining.",
        None,
    )
    max_depth: int | None = setting(
        "The maximum number of brackets open at once, or a grammar's maximum depth, in the "
        "made-up language to score on. The default is the value used in pretraining.",
        None,
        ge=1,
    )
    open_probability: float | None = setting(
        "The probability that the nesting language to score on opens a new pair of brackets. The "
        "default is the value used in pretraining.",
        None,
    )
    switches: str | None = setting(SWITCHES_HELP, None)
    language_options: tuple[str, ...] | None = setting(
        "Options that the made-up language to score on declares, each as NAME=VALUE. The "
        "defaults are the values used in pretraining.",
        None,
    )
    perturb: str | None = setting(PERTURB_HELP, None)
    window: int | None = setting(WINDOW_HELP, None, ge=1, le=10_000)


SOURCE_SETTINGS = tuple(n for n in SourceOptions.model_fields if n not in ScoreOptions.model_fields)


class TaskOptions(
    SourceOptions,
    WordOptions,
    PackedOptions,
    TextScoreOptions,
    ClassifyOptions,
    PromptOptions,
    PairOptions,
):
    """This class combines the settings of all the built-in tasks."""
