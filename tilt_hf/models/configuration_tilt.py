"""The configuration of a tilt_hf model."""

from typing import Any, ClassVar

from transformers import PreTrainedConfig

from .encoders import ENCODER_OPTIONS, ENCODERS, get_encoder_spec, is_user_class

FORMAT_VERSION = 2  # which adds `ENCODER_OPTIONS`. A config that has none of them is of version 1


class TiltConfig(PreTrainedConfig):
    """Describes one of our encoders and its head.

    The defaults are Ri & Tsuruoka's causal Transformer, or their LSTM with `encoder="lstm"`. It
    also takes the keywords of any config, such as `num_labels` and `problem_type`.

    Args:
        encoder: `"transformer"`, `"lstm"`, `"mamba"`, or the name that `register_layer` returns.
        vocab_size: Rows of the embedding matrix: the words and the five special tokens, which is
            `len(tokenizer)`.
        hidden_size: Width of the embeddings and of the encoder's output.
        num_hidden_layers: Layers of the encoder.
        num_attention_heads: Heads in each Transformer layer.
        intermediate_size: Width of a Transformer's feed-forward block; twice `hidden_size` if None.
        lstm_hidden_size: Width of an LSTM's state in each direction. If None, the smallest that
            gives it as many parameters as the Transformer of this config: 294 in the paper's.
        dropout: Rate on the embeddings, on attention weights and after each block or LSTM layer.
        bidirectional: Whether a position sees those after it, as masked pretraining needs.
        characters: If not None, a third of each input vector comes from a BiLSTM over the word's
            spelling, and these are the characters that it knows.
        probe_offsets: The positions, relative to one token, that a probe names.
        format_version: Version of the checkpoint format.
        encoder_options: The keyword arguments of your own layer, or of Mamba.
        use_positions: Whether sinusoidal positions are added to the embeddings. By default they
            are, unless the layer's class sets `use_positions = False`. An LSTM has none.
        attention_every: With 2, every second layer is attention instead of your own layer.

    Raises:
        ValueError: If a value is out of range, or the checkpoint's format is newer than this code.

    Examples:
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
        """The part of `hidden_size` that comes from spelling. Each direction gives half."""
        return 0 if self.characters is None else self.hidden_size // 6 * 2

    def _check(self) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint has format version {self.format_version}, but this tilt_hf reads "
                f"versions up to {FORMAT_VERSION}. Upgrade tilt_hf."
            )
        if self.encoder not in ENCODERS and not is_user_class(str(self.encoder)):
            raise ValueError(
                f"encoder must be {', '.join(ENCODERS)} or a name that register_layer has "
                f"returned, not {self.encoder!r}."
            )
        kind = get_encoder_spec(self.encoder)
        for name in ENCODER_OPTIONS:
            if getattr(self, name) is not None and name not in kind.options:
                raise ValueError(f"The encoder {self.encoder} does not take {name}.")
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
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {self.dropout!r}.")
        if error := kind.shape_error(self.hidden_size, self.num_attention_heads):
            raise ValueError(error)

    def _matching_lstm_size(self) -> int:
        width, layers, inner = self.hidden_size, self.num_hidden_layers, self.intermediate_size
        transformer = layers * (4 * width * width + 2 * width * inner + 9 * width + inner)
        directions = 1 + self.bidirectional

        def lstm(size: int) -> int:
            inputs = width + (layers - 1) * directions * size
            cells = 4 * size * (inputs + layers * (size + 2))
            return directions * (cells + size * width) + width

        size = 1
        while lstm(size) < transformer:
            size += 1
        return size
