"""This module lists tilt_hf's types of encoder, such as the Transformer and the LSTM.

It does not import torch, so that the code which checks a user's settings can import it quickly.
"""

import importlib
from dataclasses import dataclass, replace
from typing import Any

# Only some encoders take these config fields. A config stores them only if they are set.
ENCODER_OPTIONS = ("encoder_options", "use_positions", "attention_every")


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """A description of one type of encoder that `TiltModel` can contain, such as the LSTM.

    Attributes:
        name: The value of `TiltConfig.encoder` that selects this encoder.
        title: The encoder's name in reports and model cards.
        import_path: The encoder's class, as `.module:Class`. The class takes a `TiltConfig`, and
            its `forward(tokens, packing, trace)` maps [tokens, width] to [tokens, width].
        sizes: The config fields that set the encoder's size, besides its width and depth.
        options: The fields in `ENCODER_OPTIONS` that the encoder takes.
        has_readout: Whether it ends in a `final_norm`, or in a linear layer called `projection`.
        has_cache: Whether it can continue from a key-value cache. Its `forward` then also accepts a
            `Continuation` as `packing`, with tokens as [batch, new, width]. If not, each step of
            `generate` encodes the whole prefix.
        takes_padded: Whether its `forward` also accepts tokens as [batch, length, width]. It is
            called that way when hooks on its layers expect a padded batch.
        can_compile: Whether `torch.compile` may be applied to it.
        can_share_rows: Whether it keeps several sentences in one row apart, by using
            `SentenceGroup.visible`.
    """

    name: str
    title: str
    import_path: str
    sizes: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    has_readout: bool = True
    has_cache: bool = False
    takes_padded: bool = False
    can_compile: bool = True
    can_share_rows: bool = False

    def build(self, config: Any) -> Any:
        module, _, name = self.import_path.partition(":")
        return getattr(importlib.import_module(module, __package__), name)(config)

    def shape_error(self, width: int, heads: int) -> str | None:
        """Return an error message if `width` is not a multiple of the number of attention heads."""
        if "num_attention_heads" in self.sizes and width % heads:
            return f"hidden_size {width} must be a multiple of num_attention_heads {heads}."
        return None


ENCODERS: dict[str, EncoderSpec] = {}


def register_encoder(encoder: EncoderSpec) -> EncoderSpec:
    if ENCODERS.setdefault(encoder.name, encoder) is not encoder:
        raise ValueError(f"An encoder named {encoder.name} is already registered.")
    return encoder


TRANSFORMER = register_encoder(
    EncoderSpec(
        name="transformer",
        title="Transformer",
        import_path=".transformer:TransformerEncoder",
        sizes=("num_attention_heads", "intermediate_size"),
        options=("use_positions",),
        has_cache=True,
        takes_padded=True,
        can_share_rows=True,
    )
)
register_encoder(
    EncoderSpec(
        name="lstm",
        title="LSTM",
        import_path=".lstm:LstmEncoder",
        sizes=("lstm_hidden_size",),
        has_cache=True,
        takes_padded=True,
        can_compile=False,  # on a GPU it is one cuDNN kernel already
    )
)
USER_LAYER = EncoderSpec(
    name="a user's layer",
    title="A user's layer",
    import_path=".plain_layers:PlainLayerEncoder",
    sizes=TRANSFORMER.sizes,
    options=ENCODER_OPTIONS,
)
register_encoder(
    replace(
        USER_LAYER,
        name="mamba",
        title="Mamba",
        import_path=".mamba:MambaEncoder",
        can_compile=False,  # its loop over the positions would be unrolled
    )
)


def is_user_class(name: str) -> bool:
    """Return whether a name in a config has the form `Name@digest`, which marks a user's class.

    The digest is a hash of the class's source code.
    """
    return "@" in name


def get_encoder_spec(name: str) -> EncoderSpec:
    """Return the `EncoderSpec` for a value of `TiltConfig.encoder`."""
    return USER_LAYER if is_user_class(name) else ENCODERS[name]
