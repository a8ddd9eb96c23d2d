"""The settings that only some tasks take. A `TaskSpec` names the class that has its own."""

from tilt_hf.config.fields import Options, setting
from tilt_hf.config.perturbations import PERTURB_HELP, WINDOW_HELP
from tilt_hf.config.run import SAMPLE_BY_HELP, SAMPLES, SWITCHES_HELP


class TextOptions(Options):
    """Text (lm)"""

    sample_by: str | None = setting(SAMPLE_BY_HELP, None, choices=SAMPLES, identity=False)


class WordOptions(TextOptions):
    """Sentences of words (lm, with no tokenizer)"""

    tokenization: str | None = setting(
        "split running text (default: a line is a sentence)", None, choices=("moses", "mecab")
    )
    language: str = setting("whose Moses rules to use", "en")


class TokenizerOptions(Options):
    """The tokenizer (lm, classify, and the tasks that train nothing)"""

    tokenizer: str | None = setting(
        "a Hub id or a folder, or bpe to train one; with it, lm reads whole documents",
        None,
        identity=False,
    )


class ScoreOptions(TokenizerOptions):
    """Any tokenizer (lm, and the tasks that train nothing)"""

    num_examples: int | None = setting("score only so many, of each paradigm or split", None, ge=1)


class DocumentOptions(TextOptions, ScoreOptions):
    """Whole documents (lm, with a tokenizer)"""

    pack_length: int | None = setting("tokens in a row of those documents", None, ge=2)
    num_documents: int | None = setting(
        "train on only so many, or score so many of data that is scored whole (default: all of a "
        "file, and 100,000 of a Hub dataset)",
        None,
        ge=3,
    )


class EmbeddingOptions(Options):
    """A model's own vocabulary (classify, and lm with a tokenizer)"""

    fresh_embeddings: bool = setting("new embeddings, even if the model's own would do", False)


class PackedOptions(DocumentOptions, EmbeddingOptions):
    """Training on whole documents (lm, with a tokenizer)"""

    train_tokens: int | None = setting("train on only so many of their tokens", None, ge=2)
    count_cache: bool = setting(
        "also score with the context's own n-grams mixed in, at weights fitted on validation", False
    )


class HeldOutOptions(Options):
    """What to score (lm_score and prompt)"""

    held_out: bool = setting(
        "score only what training on this data holds out, and not all of it", False, identity=False
    )


class TextScoreOptions(DocumentOptions, HeldOutOptions):
    pass


class TableOptions(Options):
    """Labelled tables (classify, regress and prompt)"""

    text_pair_column: str | None = setting(
        "the column of the second text, if an example is a pair of texts", None, identity=False
    )
    input_column: str | None = setting(
        "the column that our encoders classify (default: input, if a table has each text's problem "
        "there, or else text_column)",
        None,
        identity=False,
    )


class LabelOptions(TableOptions):
    """Classes (classify and prompt)"""

    classes: tuple[str, ...] | None = setting(
        "the labels that are classes; other rows are left out (default: all)", None, identity=False
    )


class RegressOptions(TableOptions, TokenizerOptions, EmbeddingOptions):
    """Training on a labelled table (classify and regress)"""

    train_size: int | None = setting(
        "train on a sample of this size, balanced if there are classes", None, ge=1
    )
    max_length: int | None = setting("cut a text at this many tokens", None, ge=3)
    lora: bool = setting("train a LoRA adapter, and save only that", False)
    metric_for_best_model: str | None = setting(
        "what chooses the weights and the learning rate, such as f1 or matthews_correlation "
        "(default: accuracy, or spearmanr)",
        None,
    )


class ClassifyOptions(LabelOptions, RegressOptions):
    pass


class PromptOptions(LabelOptions, ScoreOptions, HeldOutOptions):
    """Prompts (prompt)"""

    shots: int = setting("solved examples in a prompt", 0, ge=0)


class PairOptions(ScoreOptions):
    """Minimal pairs (pairs)"""

    good_column: str | None = setting("the column of the good sentence", None, identity=False)
    bad_column: str | None = setting("the column of the bad sentence", None, identity=False)
    paradigm_column: str | None = setting("the column that groups pairs", None, identity=False)
    pair_order: str | None = setting(
        "in a text file of pairs", None, choices=("good_first", "bad_first"), identity=False
    )
    known_words_only: bool = setting(
        "leave out the pairs that the model's tokenizer cannot read", False, identity=False
    )


class SourceOptions(ScoreOptions):
    """A language as data (lm, pairs and answers). What is unset is as in the model's run"""

    lengths: str | None = setting("wikipedia, 12, 8-20, or counts as in 8:3,12:1", None)
    max_depth: int | None = setting("most pairs open at once, or a grammar's depth", None, ge=1)
    open_probability: float | None = setting("that a nesting language opens a pair", None)
    switches: str | None = setting(SWITCHES_HELP, None)
    language_options: tuple[str, ...] | None = setting("NAME=VALUE of the language's options", None)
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
    pass
