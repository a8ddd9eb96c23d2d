"""This module defines ELMo's config, and the token ids that its byte tokenizer produces."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedConfig

FORMAT_VERSION = 1

# A text is one flat sequence of bytes. Ids 0 to 255 are bytes inside a word, and ids 256 to 511 are
# the same bytes at the end of a word.
LAST_BYTE = 256
START_ID = 512
END_ID = 513
PAD_ID = 514


class ElmoConfig(PreTrainedConfig):
    """The config of an ELMo model. Its defaults are the model of Peters and colleagues (2018).

    Args:
        hidden_size: The width of a word's vector, and of each direction's output.
        num_hidden_layers: The number of LSTM layers in each direction.
        intermediate_size: The number of cells in each LSTM. None means eight times `hidden_size`.
        character_size: The width of a byte's embedding.
        filters: The kernel width and the number of channels of each character convolution. None
            means the published filters, with channels in proportion to `hidden_size`.
        num_highway_layers: The number of highway layers after the convolutions.
        activation: The activation after the convolutions, which is `"relu"` or `"tanh"`.
        max_word_length: The maximum number of bytes in a word, counting its start and end markers.
            Longer words are truncated.
        cell_clip: The absolute value to which an LSTM's cell states are clipped.
        projection_clip: The absolute value to which an LSTM's outputs are clipped.
        skip_connections: Whether each layer after the first adds its input to its output.
        vocab_size: The number of words that the language model can predict. The input is bytes, so
            it needs no vocabulary.
        dropout: The dropout rate on the input of each layer and of the head.
        format_version: The version of the checkpoint format.

    Raises:
        ValueError: If the activation is unknown, or the format is newer than this code.

    Examples:
        >>> from tilt_hf import ElmoConfig
        >>> ElmoConfig(hidden_size=64).intermediate_size
        512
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
                f"This checkpoint has format version {format_version}, but this tilt_hf reads "
                f"versions up to {FORMAT_VERSION}. Upgrade tilt_hf."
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
