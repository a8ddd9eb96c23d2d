"""The settings of a pretraining run."""

from dataclasses import dataclass
from typing import Self

from tilt_hf.errors import require
from tilt_hf.settings.common import RunSettings
from tilt_hf.settings.presets import PRESETS, Values
from tilt_hf.settings.schema import setting


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(RunSettings):
    """Source and objective"""

    # A source enters a run's identity by what it resolves to, not by how it was named.
    source: str = setting(
        "a language (see `tilt-hf list`)", "zipf_nesting_dependency", identity=False
    )
    vocab_size: int = setting("words of the source, without special tokens", low=1)
    lengths: str | None = setting(
        "a language's lengths: wikipedia, 12, 8-20, or counts as in 8:3,12:1", identity=False
    )
    min_length: int | None = setting("shortest sentence", low=1, identity=False)
    max_length: int | None = setting("longest sentence", low=1, identity=False)
    zipf_exponent: float | None = setting("a language's Zipf exponent (default: 1)", identity=False)
    open_probability: float | None = setting(
        "chance that a nesting language opens a pair (default: 0.4)", identity=False
    )
    data_seed: int = setting("seed of the sentences (default: the run's seed)", low=0)

    objective: str = setting("causal or masked language modelling", "clm", choices=("clm", "mlm"))
    mlm_probability: float = setting("share of tokens that mlm predicts", 0.15, low=0.001, high=1)
    mask_replace_prob: float = setting("share of those that is masked", 0.8, low=0, high=1)
    random_replace_prob: float = setting("share of those that is random", 0.1, low=0, high=1)

    max_steps: int = setting("updates to make", low=1)
    eval_steps: int = setting("steps between validations", 500, low=1, identity=False)
    validation_sentences: int = setting("sentences to validate on", 2000, low=1)

    @classmethod
    def _defaults(cls, given: Self) -> Values:
        preset = PRESETS[given.preset]
        own = {"encoder": "transformer", "data_seed": given.seed}
        return own | preset["shape"] | preset["training"] | preset["pretrain"]

    def _check(self) -> None:
        super()._check()
        require(
            self.mask_replace_prob + self.random_replace_prob <= 1,
            "mask_replace_prob and random_replace_prob must add up to 1 or less.",
        )
