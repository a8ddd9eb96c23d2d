"""How a language model was given its text. It is kept in the config, and so with the weights."""

from dataclasses import asdict, dataclass, fields

from transformers import PreTrainedConfig

KEY = "trained_on"


@dataclass(frozen=True)
class TrainingFormat:
    context: int | None = None  # the tokens of a row, if it was trained on rows
    ends: bool = False  # whether it was trained on sentences, and to predict their ends
    tokenization: str | None = None  # that cut its text into sentences and words
    language: str | None = None

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "TrainingFormat":
        stored = getattr(config, KEY, None) or {}
        return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})

    def record_in(self, config: PreTrainedConfig) -> None:
        setattr(config, KEY, {name: value for name, value in asdict(self).items() if value})


def clear_training_format(config: PreTrainedConfig) -> None:
    """For a config that another model is built from."""
    vars(config).pop(KEY, None)
