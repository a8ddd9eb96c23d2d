"""The configuration of ELMo, and the ids that its tokenizer gives."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedConfig

FORMAT_VERSION = 1

# A text is a flat run of bytes. Ids 0 to 255 are bytes inside a word, and 256 to 511 end one.
LAST_BYTE = 256
START_ID, END_ID, PAD_ID = 512, 513, 514


class ElmoConfig(PreTrainedConfig):
    """The defaults are the published model of Peters and colleagues (2018).

    Args:
        hidden_size: Width of a word's vector, and of each direction's output.
        num_hidden_layers: LSTM layers in each direction.
        intermediate_size: Cells of an LSTM; eight times `hidden_size` if None.
        character_size: Width of a byte's embedding.
        filters: (width, count) of each convolution. If None, the published ones in proportion to
            `hidden_size`.
        num_highway_layers: Highway layers after the convolutions.
        activation: After the convolutions: `"relu"` or `"tanh"`.
        max_word_length: Positions of a word, with its start and end. Later bytes are not read.
        cell_clip: Bound on an LSTM's cells.
        projection_clip: Bound on its outputs.
        skip_connections: Whether a layer after the first adds its input to its output.
        vocab_size: Words that the language model can predict. The input has no vocabulary.
        dropout: Rate on the input of each layer and of the head.
        format_version: Version of the checkpoint format.

    Raises:
        ValueError: If the activation is unknown, or the format is newer than this code.

    Examples:
        >>> model = ElmoModel(ElmoConfig(hidden_size=64))
    """

    model_type = "tilt_elmo"

    def __init__(
        self,
        hidden_size: int = 512,
        num_hidden_layers: int = 2,
        intermediate_size: int | None = None,
        character_size: int = 16,
        filters: Sequence[Sequence[int]] | None = None,
        num_highway_layers: int = 2,
        activation: str = "relu",
        max_word_length: int = 50,
        cell_clip: float = 3.0,
        projection_clip: float = 3.0,
        skip_connections: bool = True,
        vocab_size: int = 32_005,
        dropout: float = 0.1,
        format_version: int = FORMAT_VERSION,
        **kwargs: Any,
    ) -> None:
        if format_version > FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint has format version {format_version}. Upgrade tilt_hf."
            )
        if activation not in ("relu", "tanh"):
            raise ValueError(f"activation must be relu or tanh, not {activation!r}.")
        published = enumerate((32, 32, 64, 128, 256, 512, 1024), 1)
        filters = filters or [(width, max(1, n * hidden_size // 512)) for width, n in published]
        self.format_version = format_version
        self.hidden_size = hidden_size
        self.num_hidden_layers = num_hidden_layers
        self.intermediate_size = intermediate_size or 8 * hidden_size
        self.character_size = character_size
        self.filters = [list(pair) for pair in filters]
        self.num_highway_layers = num_highway_layers
        self.activation = activation
        self.max_word_length = max_word_length
        self.cell_clip = cell_clip
        self.projection_clip = projection_clip
        self.skip_connections = skip_connections
        self.vocab_size = vocab_size
        self.dropout = dropout
        super().__init__(**kwargs)
