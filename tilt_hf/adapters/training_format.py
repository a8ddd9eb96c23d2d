"""This module records in a model's config how its training text was laid out and tokenized."""

from dataclasses import asdict, dataclass, fields

from transformers import PreTrainedConfig

KEY = "trained_on"


@dataclass(frozen=True)
class TrainingFormat:
    """The form in which a language model saw its training text. It is saved in the config.

    Attributes:
        context: The number of tokens in a row, if the text was packed into fixed-length rows.
        ends: Whether the model was trained on separate sentences, and to predict where they end.
        tokenization: The setting that split the text into sentences and words.
        language: The code of the natural language whose tokenization rules were used, such as `en`.
    """

    context: int | None = None
    ends: bool = False
    tokenization: str | None = None
    language: str | None = None

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "TrainingFormat":
        stored = getattr(config, KEY, None) or {}
        return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})

    def record_in(self, config: PreTrainedConfig) -> None:
        setattr(config, KEY, {name: value for name, value in asdict(self).items() if value})


def clear_training_format(config: PreTrainedConfig) -> None:
    """Remove a config's note of how its model's training text was laid out and tokenized.

    The note would be wrong for a new model that is built from the config.
    """
    vars(config).pop(KEY, None)
