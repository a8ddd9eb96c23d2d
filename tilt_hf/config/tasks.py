"""This module describes the downstream tasks and their metrics.

It does not import torch, so settings and reports can read the descriptions cheaply.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tilt_hf.config import task_options
from tilt_hf.config.fields import Options
from tilt_hf.config.presets import Values
from tilt_hf.user_code import UserCode


@dataclass(frozen=True)
class Metric:
    """A `Metric` describes a score that reports show and that experiments can compare.

    Args:
        name: The score's key in a task's scores. A run's results report it as `validation_NAME`
            and `test_NAME`.
        label: The name that tables and figures show for it.
        higher_is_better: Whether a higher value is better.
        is_share: Whether it is a fraction between 0 and 1, which is shown as a percentage.
        digits: The number of decimal places that a table shows.
        in_table: Whether a report's table shows it beside the task's main metric.
        is_per_token: Whether it is measured per token, and so can be compared only between runs
            with the same vocabulary.
        is_across_texts: Whether it can be compared between runs scored on different data.

    Examples:
        >>> from tilt_hf import Metric
        >>> mse = Metric("mse", "mean squared error", higher_is_better=False, is_share=False)
        >>> mse.sign
        -1
    """

    name: str
    label: str
    higher_is_better: bool = True
    is_share: bool = True
    digits: int = 1
    in_table: bool = False
    is_per_token: bool = False
    is_across_texts: bool = False

    @property
    def sign(self) -> int:
        """Return 1 if higher values are better, and -1 if lower values are."""
        return 1 if self.higher_is_better else -1

    @property
    def scale(self) -> int:
        """Return the factor for display: 100 for a percentage, and otherwise 1."""
        return 100 if self.is_share else 1


@dataclass(frozen=True, eq=False)
class DataFormat:
    """One file format of a downstream task's data. Two instances are never equal."""

    suffix: str | None = None  # A file with this suffix is taken to have this format.


@dataclass(frozen=True, kw_only=True)
class CardText:
    """This holds what a model card says about a task or a pretraining objective."""

    hub_task: str
    metrics: tuple[str, ...]
    auto_class: str = "AutoModel"
    usage: str = ""  # These are lines of Python that use `model` and `tokenizer`.
    has_pipeline: bool = False  # Whether `pipeline(hub_task)` can run the model.
    figure: tuple[str, str] | None = None  # This is a caption and a file that the task saves.
    limits: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """A description of a downstream task, used to check settings and to write reports and cards.

    Attributes:
        metrics: The task's metrics, with the main (headline) one first. A run reports each as
            `validation_NAME` and `test_NAME`.
        selects_on_loss: Whether the loss selects a run's best weights, instead of the main metric.
        data_format: The format of the files that the task reads. With None, the task generates
            `default_data` itself.
        objectives: The pretraining objectives whose models can do the task. The first one is used
            to pretrain tilt_hf's own architectures for it.
        trains: If False, the checkpoint is scored as it is, with its own head and tokenizer.
        frozen: Whether the layers between the embeddings and the head are frozen by default.
        uses_model_tokenizer: Whether the task uses the checkpoint's tokenizer, if there is one.
        options: The class that declares the task's settings. Other tasks' settings are refused.
        size_setting: The setting that limits the amount of training data. A study can vary it to
            draw a learning curve.
        has_offsets: Whether the task reports `accuracy_by_offset`, the accuracy of recalling the
            token at each relative position.
        presets: The task's training settings for each preset. The values under "tuned" take
            priority when nothing is frozen. A value may be a function of `train_size`.
        code: Where the task is defined, if a user registered it.
    """

    name: str
    description: str
    metrics: tuple[Metric, ...]
    card: CardText
    selects_on_loss: bool = False
    data_format: DataFormat | None = None
    default_data: str | None = None
    objectives: tuple[str, ...] = ("clm", "mlm", "bilm")
    trains: bool = True
    frozen: bool = True
    uses_model_tokenizer: bool = False
    options: type[Options] = Options
    size_setting: str | None = None
    has_offsets: bool = False
    presets: Mapping[str, Values] = field(default_factory=dict)
    code: UserCode | None = None

    @property
    def headline(self) -> Metric:
        return self.metrics[0]


TASKS: dict[str, TaskSpec] = {}
METRICS: dict[str, Metric] = {}


def _register_built_in(task: TaskSpec) -> TaskSpec:
    TASKS[task.name] = task
    METRICS.update({metric.name: metric for metric in task.metrics})
    return task


OWN_SOURCE = "source"  # As a value of `data`, this means what the model was pretrained on.
DOCUMENTS = DataFormat()
PAIR_FILES = DataFormat()
LANGUAGE = DataFormat()
TEXT = DataFormat()
TREEBANK = DataFormat(".conllu")
TABLE = DataFormat()
ROWS = DataFormat()  # This is a table with any columns, which a user's own task reads.

_LOWER_IS_BETTER: Values = {"higher_is_better": False, "is_share": False}
LOSS = Metric("loss", "loss", digits=3, is_per_token=True, **_LOWER_IS_BETTER)
ACCURACY = Metric("accuracy", "accuracy (%)")
# A study derives these three from a run's validations, or from the runs of a learning curve.
TOKENS = Metric(
    "tokens", "real tokens to the goal", digits=0, is_per_token=True, **_LOWER_IS_BETTER
)
ALL_TOKENS = Metric(
    "tokens_with_warm_start",
    "tokens to the goal, with the warm start",
    digits=0,
    is_per_token=True,
    **_LOWER_IS_BETTER,
)
AREA = Metric("area", "area under the curve (%)")

LM = _register_built_in(
    TaskSpec(
        name="lm",
        description="causal language modelling, scored by perplexity",
        metrics=(
            Metric("perplexity", "perplexity", is_per_token=True, **_LOWER_IS_BETTER),
            LOSS,
            TOKENS,
            ALL_TOKENS,
        ),
        selects_on_loss=True,
        data_format=TEXT,
        default_data="ptb",
        objectives=("clm",),
        options=task_options.WordOptions,
        presets={
            "tiny": {"vocab_size": 2000, "max_steps": 600, "learning_rate": 2e-2}
            | {"tuned": {"learning_rate": 1e-2}},
            "small": {"num_train_epochs": 3, "learning_rate": 2e-2}
            | {"tuned": {"learning_rate": 1e-2}},
            "frugal": {"num_train_epochs": 4, "learning_rate": 5e-3, "weight_decay": 0.1}
            | {"dropout": 0.0, "tuned": {"learning_rate": 2e-3}},
            "swift": {"num_train_epochs": 2, "learning_rate": 5e-3, "weight_decay": 0.3}
            | {"lr_scheduler_type": "trapezoid", "dropout": 0.0, "tuned": {"learning_rate": 2e-3}},
            "paper": {"num_train_epochs": 200},
        },
        card=CardText(
            hub_task="text-generation",
            has_pipeline=True,
            metrics=("validation_perplexity", "test_perplexity"),
            auto_class="AutoModelForCausalLM",
            usage="print(tokenizer.decode(model.generate(max_new_tokens=20, do_sample=True)[0]))",
            limits=(
                "Its perplexity is comparable only with that of models with the same vocabulary.",
            ),
        ),
    )
)

BITS_PER_BYTE = Metric("bits_per_byte", "bits per byte", digits=4, **_LOWER_IS_BETTER)
CACHED_LOSS = replace(LOSS, name="cached_loss", label="loss with a counting cache")
_PACKED: Values = {"tokenizer": "bpe", "pack_length": 256, "batch_size": 8, "num_train_epochs": 1}
_PACKED |= {"dropout": 0.0, "weight_decay": 0.1, "max_grad_norm": 1.0, "warmup_steps": 0.03}
_PACKED |= {"lr_scheduler_type": "trapezoid", "learning_rate": 3e-3, "vocab_size": 4096}
_TEXT_CARD = replace(
    LM.card,
    metrics=("validation_bits_per_byte", "test_bits_per_byte"),
    limits=(
        "Bits per byte are comparable between models with different tokenizers, but perplexities "
        "are not.",
    ),
)
PACKED_LM = _register_built_in(
    TaskSpec(
        name="packed_lm",
        description="language modelling on whole documents (lm with --tokenizer), scored "
        "by bits per byte",
        metrics=(BITS_PER_BYTE, LOSS, LM.headline, CACHED_LOSS, TOKENS, ALL_TOKENS),
        selects_on_loss=True,
        data_format=DOCUMENTS,
        default_data="ptb",
        objectives=("clm",),
        options=task_options.PackedOptions,
        size_setting="train_tokens",
        presets={
            "tiny": _PACKED | {"pack_length": 128, "vocab_size": 1024},
            "small": _PACKED,
            "frugal": _PACKED | {"batch_size": 16, "learning_rate": 2e-3, "vocab_size": 8192},
            "paper": _PACKED
            | {"batch_size": 32, "pack_length": 1024, "learning_rate": 1e-3}
            | {"vocab_size": 32_000},
        },
        card=_TEXT_CARD,
    )
)
PARSE = _register_built_in(
    TaskSpec(
        name="parse",
        description="dependency parsing, scored by UAS and LAS",
        metrics=(Metric("las", "LAS (%)"), Metric("uas", "UAS (%)", in_table=True)),
        data_format=TREEBANK,
        default_data="ud_en_ewt",
        objectives=("mlm", "clm"),
        presets={
            "tiny": {"vocab_size": 2000, "max_steps": 600, "learning_rate": 1e-2},
            "small": {"num_train_epochs": 8, "learning_rate": 3e-3},
            "frugal": {"num_train_epochs": 8, "learning_rate": 2e-3},
            "paper": {"num_train_epochs": 200},
        },
        card=CardText(
            hub_task="token-classification",
            metrics=("validation_las", "test_uas", "test_las"),
            usage="""\
[(heads, relations)] = model.parse([["The", "cat", "sleeps", "."]], tokenizer)
print(heads, relations)  # heads count from 1, and 0 is the root""",
        ),
    )
)

PROBE = _register_built_in(
    TaskSpec(
        name="probe",
        description="predicting a token's neighbours from its hidden state, scored by "
        "accuracy at each offset",
        metrics=(ACCURACY,),
        default_data="random_sequences",
        has_offsets=True,
        presets={
            "tiny": {"max_steps": 600, "learning_rate": 1e-2},
            "small": {"num_train_epochs": 1, "learning_rate": 1e-2}
            | {"tuned": {"learning_rate": 3e-3}},
            "frugal": {"num_train_epochs": 1, "learning_rate": 5e-3}
            | {"tuned": {"learning_rate": 2e-3}},
            "paper": {"num_train_epochs": 200},
        },
        card=CardText(
            hub_task="feature-extraction",
            metrics=("validation_accuracy", "test_accuracy"),
            usage="""\
inputs = tokenizer(" ".join(map(str, range(20))), return_tensors="pt")
guesses = model(**inputs, columns=inputs.input_ids.new_tensor([11])).logits[0].argmax(-1)
print(model.config.probe_offsets, tokenizer.convert_ids_to_tokens(guesses.tolist()))""",
            figure=("Test accuracy at each offset", "probe.png"),
        ),
    )
)


def _nilm_batch_size(train_size: int | None) -> int:
    """Return the batch size of Madasu and Srivastava (2022) for their generated tasks (NILM).

    It is 16, and falls to as little as 2 for tiny training sets.
    """
    return 2 ** sum((train_size or math.inf) > size for size in (0, 40, 160, 640))


_FINE_TUNING: Values = {"batch_size": 16, "dropout": 0.1, "max_grad_norm": 1.0}
_FINE_TUNING |= {"lr_scheduler_type": "linear", "num_train_epochs": 10}
CLASSIFY = _register_built_in(
    TaskSpec(
        name="classify",
        description="classification on a NILM task or a table of texts and labels, scored "
        "by accuracy",
        metrics=(
            ACCURACY,
            Metric("balanced_accuracy", "balanced accuracy (%)"),
            AREA,
            Metric("f1", "F1 (%)"),
            Metric("macro_f1", "macro F1 (%)"),
            Metric("matthews_correlation", "Matthews correlation", is_share=False, digits=3),
            Metric("long_accuracy", "accuracy on longer inputs (%)", in_table=True),
        ),
        data_format=TABLE,
        objectives=("mlm", "clm", "bilm"),
        frozen=False,
        uses_model_tokenizer=True,
        options=task_options.ClassifyOptions,
        size_setting="train_size",
        presets={
            "tiny": _FINE_TUNING | {"num_train_epochs": 3, "learning_rates": (2e-4, 1e-3)},
            "small": _FINE_TUNING | {"learning_rates": (4e-5, 2e-4, 1e-3)},
            "frugal": _FINE_TUNING | {"learning_rates": (4e-5, 2e-4, 1e-3)},
            "paper": _FINE_TUNING
            | {"batch_size": _nilm_batch_size, "learning_rate": 5e-5}
            | {"warmup_steps": 500, "patience": 0},
        },
        card=CardText(
            hub_task="text-classification",
            has_pipeline=True,
            metrics=("validation_accuracy", "test_accuracy"),
            auto_class="AutoModelForSequenceClassification",
            usage="""\
logits = model(**tokenizer("a b b a", return_tensors="pt")).logits
print(model.config.id2label[int(logits.argmax())])""",
        ),
    )
)

REGRESS = _register_built_in(
    replace(
        CLASSIFY,
        name="regress",
        description="regression on a table of texts and numbers, scored by Spearman's correlation",
        metrics=(
            Metric("spearmanr", "Spearman correlation", is_share=False, digits=3),
            Metric("pearson", "Pearson correlation", is_share=False, digits=3, in_table=True),
            Metric("mse", "mean squared error", digits=3, **_LOWER_IS_BETTER),
        ),
        options=task_options.RegressOptions,
        card=replace(
            CLASSIFY.card,
            metrics=("validation_spearmanr", "test_spearmanr"),
            usage='print(model(**tokenizer("a b b a", return_tensors="pt")).logits.item())',
        ),
    )
)
SEQUENCE_HEADS = (CLASSIFY, REGRESS)  # These tasks give one answer per text or pair of texts.

LM_SCORE = _register_built_in(
    TaskSpec(
        name="lm_score",
        description="a model's bits per byte on documents, with no training",
        metrics=(BITS_PER_BYTE, LOSS, LM.headline),
        data_format=DOCUMENTS,
        objectives=("clm",),
        trains=False,
        options=task_options.TextScoreOptions,
        card=replace(_TEXT_CARD, metrics=("test_bits_per_byte",)),
    )
)
PAIRS = _register_built_in(
    TaskSpec(
        name="pairs",
        description="preferring the grammatical sentence of a minimal pair, with no training",
        metrics=(ACCURACY,),
        data_format=PAIR_FILES,
        default_data="blimp",
        objectives=("clm", "mlm"),
        trains=False,
        options=task_options.PairOptions,
        card=CardText(hub_task="feature-extraction", metrics=("test_accuracy",)),
    )
)
EXCESS_LOSS = Metric(
    "excess_loss",
    "loss above the optimum",
    digits=3,
    in_table=True,
    is_across_texts=True,
    **_LOWER_IS_BETTER,
)
SOURCE_LM = _register_built_in(
    TaskSpec(
        name="source_lm",
        description="a model's loss on its pretraining source or on a made-up language, "
        "with no training",
        metrics=(
            LOSS,
            EXCESS_LOSS,
            Metric(
                "optimal_loss_bound",
                "the optimum is at most",
                digits=3,
                in_table=True,
                **_LOWER_IS_BETTER,
            ),
            LM.headline,
        ),
        data_format=LANGUAGE,
        default_data=OWN_SOURCE,
        objectives=("clm",),
        trains=False,
        options=task_options.SourceOptions,
        card=replace(LM.card, metrics=("test_loss",)),
    )
)
SOURCE_PAIRS = _register_built_in(
    replace(
        SOURCE_LM,
        name="source_pairs",
        description="preferring a made-up language's sentences to corrupted copies, with "
        "no training",
        metrics=(
            ACCURACY,
            Metric("word_count_accuracy", "by word counts alone (%)", in_table=True),
            Metric("bigram_accuracy", "by bigrams alone (%)", in_table=True),
        ),
        card=PAIRS.card,
    )
)
ANSWERS = _register_built_in(
    replace(
        SOURCE_LM,
        name="answers",
        description="accuracy on the answers of a task such as mqar, with no further training",
        metrics=(ACCURACY, LOSS),
        card=PAIRS.card,
    )
)
# When the data is a made-up language, the task in each key is replaced by the task in its value.
ON_A_LANGUAGE = {LM.name: SOURCE_LM, LM_SCORE.name: SOURCE_LM, PAIRS.name: SOURCE_PAIRS}
RETRIEVAL = _register_built_in(
    TaskSpec(
        name="retrieval",
        description="copying from the context, with no training",
        metrics=(
            Metric("copy_gain", "copy gain (nats)", is_share=False, digits=2),
            Metric(
                "repeat_loss", "loss on a repeated list (%)", higher_is_better=False, in_table=True
            ),
        ),
        default_data="repeated_lists",
        objectives=("clm",),
        trains=False,
        options=task_options.ScoreOptions,
        card=replace(LM.card, metrics=("test_copy_gain",), limits=()),
    )
)
PROMPT = _register_built_in(
    TaskSpec(
        name="prompt",
        description="answering NILM's questions from a prompt, with no training",
        metrics=(ACCURACY, *(metric for metric in CLASSIFY.metrics[1:] if metric is not AREA)),
        data_format=TABLE,
        objectives=("clm",),
        trains=False,
        options=task_options.PromptOptions,
        card=replace(LM.card, metrics=("test_accuracy",), limits=()),
    )
)
