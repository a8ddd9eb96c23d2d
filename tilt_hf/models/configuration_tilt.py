"""This module defines `TiltConfig`, the config of tilt_hf's own encoders and their heads."""

from typing import Any, ClassVar

from transformers import PreTrainedConfig

from .encoders import ENCODER_OPTIONS, ENCODERS, get_encoder_spec, is_user_class

# Version 2 added the fields in `ENCODER_OPTIONS`. A config that sets none of them is saved as
# version 1.
FORMAT_VERSION = 2


class TiltConfig(PreTrainedConfig):
    """The config of one of tilt_hf's own encoders and its head.

    The defaults are the causal Transformer of Ri and Tsuruoka (2022), or their LSTM with
    `encoder="lstm"`. It also takes the keywords of any `transformers` config, such as `num_labels`
    and `problem_type`.

    Args:
        encoder: `"transformer"`, `"lstm"`, `"mamba"`, or the name that `register_layer` returns.
        vocab_size: The number of rows in the embedding matrix. It counts the words and the five
            special tokens, so it equals `len(tokenizer)`.
        hidden_size: The width of the embeddings and of the encoder's output.
        num_hidden_layers: The number of layers in the encoder.
        num_attention_heads: The number of attention heads in each Transformer layer.
        intermediate_size: The width of a Transformer's feed-forward block. None means twice
            `hidden_size`.
        lstm_hidden_size: The width of an LSTM's state in each direction. None means the smallest
            width that gives it as many parameters as a Transformer with this config, which is 294
            for the defaults.
        dropout: The dropout rate on the embeddings, on the attention weights and after each block
            or LSTM layer.
        bidirectional: Whether each position also sees later ones, as masked pretraining needs.
        characters: The characters that the parser's character-level BiLSTM knows. If it is set, a
            third of each input vector is computed from the word's spelling.
        probe_offsets: For a probe, the relative positions of the words that it predicts from one
            token's vector, such as `[-1, 0]` for the previous word and the word itself.
        tie_word_embeddings: Whether a language model's output layer shares the embedding matrix.
        pad_token_id: The id of the padding token.
        bos_token_id: The id of the token that starts a sentence.
        eos_token_id: The id of the token that ends a sentence.
        format_version: The version of the checkpoint format.
        encoder_options: The keyword arguments for the constructor of your own layer, or of Mamba.
        use_positions: Whether sinusoidal positions are added to the embeddings. By default they
            are, unless the layer's class sets `use_positions = False`. An LSTM has none.
        attention_every: How often a layer uses attention instead of your own layer. With 2, every
            second layer does.

    Raises:
        ValueError: If a value is out of range, or the checkpoint's format is newer than this code.

    Examples:
        >>> from tilt_hf import TiltConfig
        >>> config = TiltConfig("lstm", vocab_size=105, hidden_size=64)
    """

    model_type = "tilt"
    keys_to_ignore_at_inference: ClassVar = ["cache", "past_key_values", "arc_scores"]
    encoder_options: dict[str, Any] | None = None
    use_positions: bool | None = None
    attention_every: int | None = None

    def __init__(
        self,
        encoder: str = "transformer",
        vocab_size: int = 32_005,
        hidden_size: int = 300,
        num_hidden_layers: int = 3,
        num_attention_heads: int = 4,
        intermediate_size: int | None = None,
        lstm_hidden_size: int | None = None,
        dropout: float = 0.1,
        bidirectional: bool = False,
        characters: str | None = None,
        probe_offsets: list[int] | None = None,
        tie_word_embeddings: bool = True,
        pad_token_id: int | None = 0,
        bos_token_id: int | None = 2,
        eos_token_id: int | None = 3,
        format_version: int = 1,
        encoder_options: dict[str, Any] | None = None,
        use_positions: bool | None = None,
        attention_every: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.format_version = format_version
        options = (encoder_options, use_positions, attention_every)
        for name, value in zip(ENCODER_OPTIONS, options, strict=True):
            if value is not None:
                setattr(self, name, value)
                self.format_version = max(format_version, 2)
        self.encoder = encoder
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.num_hidden_layers = num_hidden_layers
        self.num_attention_heads = num_attention_heads
        self.intermediate_size = 2 * hidden_size if intermediate_size is None else intermediate_size
        self.lstm_hidden_size = lstm_hidden_size
        self.dropout = dropout
        self.bidirectional = bidirectional
        self.characters = characters
        self.probe_offsets = probe_offsets
        self.tie_word_embeddings = tie_word_embeddings
        self.pad_token_id = pad_token_id
        self.bos_token_id = bos_token_id
        self.eos_token_id = eos_token_id
        self._check()
        if "lstm_hidden_size" in get_encoder_spec(encoder).sizes and lstm_hidden_size is None:
            self.lstm_hidden_size = self._matching_lstm_size()
        super().__init__(**kwargs)

    @property
    def character_size(self) -> int:
        """Return how many of the `hidden_size` input features come from a word's spelling.

        Each direction of the character-level BiLSTM provides half of them.
        """
        return 0 if self.characters is None else self.hidden_size // 6 * 2

    def _check(self) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint has format version {self.format_version}, but this tilt_hf reads "
                f"versions up to {FORMAT_VERSION}. Upgrade tilt_hf."
            )
        if self.encoder not in ENCODERS and not is_user_class(str(self.encoder)):
            raise ValueError(
                f"encoder must be one of {', '.join(ENCODERS)}, or a name that register_layer has "
                f"returned, not {self.encoder!r}."
            )
        spec = get_encoder_spec(self.encoder)
        for name in ENCODER_OPTIONS:
            if getattr(self, name) is not None and name not in spec.options:
                raise ValueError(f"The encoder {self.encoder} does not take {name}. Remove it.")
        if self.attention_every is not None and not (
            2 <= self.attention_every <= self.num_hidden_layers
        ):
            raise ValueError(
                f"attention_every must be from 2 to num_hidden_layers, which is "
                f"{self.num_hidden_layers}, not {self.attention_every}."
            )
        sizes = ["vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"]
        if self.lstm_hidden_size is not None:
            sizes.append("lstm_hidden_size")
        for name in (*sizes, "intermediate_size"):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a positive integer, not {value!r}.")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {self.dropout!r}.")
        if error := spec.shape_error(self.hidden_size, self.num_attention_heads):
            raise ValueError(error)

    def _matching_lstm_size(self) -> int:
        """Return the smallest LSTM width with at least as many parameters as the Transformer."""
        width = self.hidden_size
        layers = self.num_hidden_layers
        inner = self.intermediate_size
        transformer_parameters = layers * (
            4 * width * width + 2 * width * inner + 9 * width + inner
        )
        directions = 1 + self.bidirectional

        def lstm_parameters(size: int) -> int:
            inputs = width + (layers - 1) * directions * size
            cells = 4 * size * (inputs + layers * (size + 2))
            return directions * (cells + size * width) + width

        size = 1
        while lstm_parameters(size) < transformer_parameters:
            size += 1
        return size
