"""The registry of our encoders. It needs no torch, so that settings can read it."""

import importlib
from dataclasses import dataclass, replace
from typing import Any

# The values of a config that only some encoders take. A config holds them only where they are set.
ENCODER_OPTIONS = ("encoder_options", "use_positions", "attention_every")


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """A kind of body under `TiltModel`.

    Attributes:
        import_path: `.module:Class`. The class takes a `TiltConfig`, and its
            `forward(tokens, packing, trace)` maps [tokens, width] to the same.
        has_cache: Whether its `forward` also takes a `Continuation` in place of the packing, with
            tokens as [batch, new, width]. Otherwise each step of `generate` rereads the prefix.
        takes_padded: Whether it also takes tokens as [batch, length, width] with a packing. It is
            called so when hooks inside it expect that shape.
        sizes: The values of the config that shape it, besides its width and depth.
        options: Those of `ENCODER_OPTIONS` that it takes.
    """

    name: str
    title: str
    import_path: str
    sizes: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    has_readout: bool = True  # a `final_norm`, or a last linear map called `projection`
    has_cache: bool = False
    takes_padded: bool = False
    can_compile: bool = True
    can_share_rows: bool = False  # whether it keeps a row's sentences apart, by `Group.visible`

    def build(self, config: Any) -> Any:
        module, _, name = self.import_path.partition(":")
        return getattr(importlib.import_module(module, __package__), name)(config)

    def shape_error(self, width: int, heads: int) -> str | None:
        if "num_attention_heads" in self.sizes and width % heads:
            return f"hidden_size {width} must be a multiple of num_attention_heads {heads}."
        return None


ENCODERS: dict[str, EncoderSpec] = {}


def register_encoder(encoder: EncoderSpec) -> EncoderSpec:
    if ENCODERS.setdefault(encoder.name, encoder) is not encoder:
        raise ValueError(f"There is an encoder {encoder.name} already.")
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
    """Return whether a config's name for a class has the form `Name@digest`."""
    return "@" in name


def get_encoder_spec(name: str) -> EncoderSpec:
    """Return the kind of encoder that a config names."""
    return USER_LAYER if is_user_class(name) else ENCODERS[name]
