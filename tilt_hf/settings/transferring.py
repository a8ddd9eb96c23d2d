"""The settings of a transfer run."""

from dataclasses import dataclass
from typing import Any, Self

from tilt_hf.errors import require
from tilt_hf.settings.common import RunSettings
from tilt_hf.settings.presets import PRESETS, Values
from tilt_hf.settings.schema import setting

CONTROLS = {
    "scratch": "random weights, nothing frozen",
    "random": "random weights, frozen",
    "random_norm": "random weights, frozen but for the final norm",
    "shuffled": "the pretrained weights, each tensor's values permuted",
}
TASKS = {
    "lm": "causal language modelling, scored by perplexity",
    "parse": "dependency parsing, scored by UAS and LAS",
    "probe": "naming a token's neighbours from its vector, scored by accuracy at each offset",
    "classify": "a NILM task or a table of texts and labels, scored by accuracy",
}
TUNED_TASKS = ("classify",)  # which freeze nothing unless they are told to
MASKED_TASKS = ("parse", "classify")  # whose encoders are bidirectional by default
DEFAULT_DATA = {"lm": "ptb", "parse": "ud_en_ewt", "probe": "random_sequences"}
UNTRAINED = ("random", "scratch")  # stand for a model, with the preset's shape


@dataclass(frozen=True, kw_only=True)
class TransferSettings(RunSettings):
    """Encoder and target"""

    # The model and the data enter a run's identity by their digests, not by their paths.
    model: str = setting("a run folder, a Hub id, random or scratch", identity=False)
    revision: str | None = setting("branch, tag or commit of a Hub model", identity=False)
    control: str | None = setting("train this control of the model instead", choices=CONTROLS)
    objective: str | None = setting(
        "make random or scratch causal or bidirectional (default: what the task wants)",
        choices=("clm", "mlm"),
        identity=False,
    )
    freeze_encoder: bool = setting(
        "freeze the body (default: yes, but not for scratch or to classify)"
    )
    trainable: tuple[str, ...] = setting(
        "parts of a frozen body that still train, such as norms, final_norm or layers.0", ()
    )
    parts: tuple[str, ...] | None = setting(
        "carry only these over, such as attention, feed_forward or norms; the rest is random"
    )
    layers: tuple[int, ...] | None = setting("carry only these layers over, from 0", low=0)

    task: str = setting("the target", "lm", choices=TASKS)
    data: str | None = setting("named data, a file, or a folder of splits", identity=False)
    text_column: str = setting("the column that holds the text", "text", identity=False)
    label_column: str = setting("the column that holds the label", "label", identity=False)
    tokenization: str | None = setting(
        "split running text for the task lm (default: a line is a sentence)",
        choices=("moses", "mecab"),
    )
    language: str | None = setting("whose Moses rules to use (default: en)")
    train_size: int | None = setting("classify from a balanced sample of this size", low=1)
    max_length: int | None = setting("cut a text to classify at this many tokens", low=3)
    fresh_embeddings: bool | None = setting("classify with new embeddings, not the model's own")
    vocab_size: int | None = setting("keep only this many of the commonest words", low=1)

    learning_rates: tuple[float, ...] | None = setting(
        "train at each of these, and keep the best on validation", low=1e-12
    )
    max_steps: int | None = setting("updates to make, instead of num_train_epochs", low=1)
    num_train_epochs: float | None = setting("passes over the training data", low=1e-6)
    eval_steps: int | None = setting("steps between validations (default: an epoch)", low=1)
    patience: int = setting(
        "stop after this many validations past the warm-up with no gain; 0 never stops", 3, low=0
    )

    @classmethod
    def preview(cls, **given: Any) -> Self:
        """The encoder need not exist yet either."""
        return super().preview(**{"model": "encoder"} | given)

    @classmethod
    def _defaults(cls, given: Self) -> Values:
        preset = PRESETS[given.preset]
        untrained = given.model in UNTRAINED
        control = given.control or (given.model if untrained else None)
        frozen = given.freeze_encoder
        if frozen is None:
            frozen = control in ("random", "random_norm") or (
                control != "scratch" and given.task not in TUNED_TASKS
            )

        values: Values = preset["training"] | preset[given.task] | {"freeze_encoder": frozen}
        tuned = values.pop("tuned", {})
        if not frozen:
            values |= tuned
        if untrained:
            values |= {"encoder": "transformer", "control": control} | preset["shape"]
        if given.max_steps is not None or given.num_train_epochs is not None:
            values.pop("max_steps", None)
            values.pop("num_train_epochs", None)
        if given.learning_rate is not None:
            values.pop("learning_rates", None)
        elif given.learning_rates or "learning_rates" in values:
            values.pop("learning_rate", None)
        if (given.preset, given.task) == ("paper", "classify") and given.train_size:
            values["batch_size"] = 2 ** sum(given.train_size > size for size in (0, 40, 160, 640))
        if given.task in DEFAULT_DATA:
            values["data"] = DEFAULT_DATA[given.task]
        return values

    def _check(self) -> None:
        require(self.model, "Give model: a run folder, a Hub id, random or scratch.")
        super()._check()
        require(
            self.data, "Give data: a NILM task of `tilt-hf list`, a table, or a folder of them."
        )
        require(
            self.learning_rate is None or self.learning_rates is None,
            "Give learning_rate or learning_rates, not both.",
        )
        require(self.learning_rate or self.learning_rates, "learning_rates is empty.")
        for name in ("train_size", "max_length", "fresh_embeddings"):
            require(
                self.task == "classify" or getattr(self, name) is None,
                f"{name} is for the task classify.",
            )
        require(self.task == "lm" or not self.tokenization, "tokenization is for the task lm.")
        require(self.tokenization == "moses" or not self.language, "language is for moses.")
        require(
            self.control in (None, "shuffled") or not (self.parts or self.layers),
            f"The control {self.control} carries nothing over, so leave out parts and layers.",
        )
        require(
            self.max_steps is None or self.num_train_epochs is None,
            "Give max_steps or num_train_epochs, not both.",
        )
        require(
            not (self.model in UNTRAINED and self.control == "shuffled"),
            f"The control shuffled permutes a pretrained encoder, but model is {self.model}. "
            "Give a run folder or a Hub id.",
        )
        if self.control not in (None, "shuffled"):
            require(
                self.freeze_encoder == (self.control != "scratch"),
                f"The control {self.control} means {CONTROLS[self.control or '']}, which "
                f"freeze_encoder={self.freeze_encoder} contradicts. Leave freeze_encoder unset.",
            )
        require(
            self.freeze_encoder or not self.trainable,
            "trainable names parts of a frozen body, but this run freezes nothing. Leave it unset.",
        )
