"""This module builds an encoder around a user's own layer, or around Mamba.

A "plain layer" is any module that maps [batch, length, width] to the same shape. It replaces
attention. The encoder supplies the positions, the norms, the residual connections and the
feed-forward blocks, and it ensures that padding and other sentences do not affect the layer's
output.
"""

import inspect
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor, nn

from .configuration_tilt import TiltConfig
from .layers import Trace
from .packing import Packing
from .transformer import SelfAttention, TransformerEncoder
from .user_classes import CODE_FOLDER, USER_CLASSES, load_stored_class

# The encoder passes these arguments to a layer whose constructor accepts them.
SUPPLIED_OPTIONS = ("layer_idx", "bidirectional")
_IS_REMOTE_CODE = __name__.startswith("transformers_modules.")


class PlainLayer(nn.Module):
    """A wrapper that runs a user's layer on padded rows, with one sentence in each row."""

    runs_per_group = True  # see `Packing`

    def __init__(self, layer_class: Any, config: TiltConfig, index: int) -> None:
        super().__init__()
        accepted = inspect.signature(layer_class).parameters
        supplied = zip(SUPPLIED_OPTIONS, (index, config.bidirectional), strict=True)
        options = {name: value for name, value in supplied if name in accepted}
        # `from_pretrained` builds a model on the meta device, and fills in only the saved tensors.
        # So the layer is built on the CPU, and its non-persistent buffers are kept to be restored.
        with torch.device("cpu"):
            self.layer = layer_class(config.hidden_size, **options, **config.encoder_options or {})
        for module in self.layer.modules():
            for name, value in list(vars(module).items()):
                if isinstance(value, Tensor):  # as a buffer, it moves with the model
                    delattr(module, name)
                    module.register_buffer(name, value.detach(), persistent=False)
        for tensor in (*self.layer.parameters(), *self.layer.buffers()):
            if nn.parameter.is_lazy(tensor):
                raise ValueError(
                    "The layer contains a lazy module, such as nn.LazyLinear, whose size is not "
                    "known yet. Use a module that takes its input width as an argument."
                )
            tensor.data = tensor.data.contiguous()  # nothing can be loaded into an expanded view
        saved = self.layer.state_dict().keys()
        for path, module in self.layer.named_modules():
            module.initial_buffers = {  # see `TiltPreTrainedModel._init_weights`
                name: value
                for name, value in module.named_buffers(recurse=False, remove_duplicate=False)
                if f"{path}.{name}".removeprefix(".") not in saved
            }
        self.is_causal = not config.bidirectional
        self.takes_mask = "attention_mask" in inspect.signature(self.layer.forward).parameters

    def forward(self, tokens: Tensor, packing: Packing, trace: Trace | None = None) -> Tensor:
        mixed = []
        for group, part in packing.split(tokens):
            # Pad with a real token's vector, because a layer that normalises zeros would divide by
            # zero.
            rows = group.pad(part).where(group.real[..., None], part[0].detach())
            mixed.append(group.unpad(self.run(rows, group.real)))
        return torch.cat(mixed) if len(mixed) > 1 else mixed[0]

    def run(self, rows: Tensor, is_real: Tensor) -> Tensor:
        """Run the user's layer on right-padded rows. `is_real` is false on the padding."""
        if self.takes_mask:
            return self.layer(rows, attention_mask=is_real)
        if self.is_causal:  # No real token sees the padding, which comes after it.
            return self.layer(rows)
        lengths = is_real.sum(1)
        output = torch.zeros_like(rows)
        for length in lengths[lengths > 0].unique().tolist():
            chosen = (lengths == length).nonzero()[:, 0]
            output[chosen, :length] = self.layer(rows[chosen, :length]).to(output.dtype)
        return output


class PlainLayerEncoder(TransformerEncoder):
    """A Transformer encoder in which another layer replaces attention.

    That layer is `layer_class`, such as Mamba. By default it is the user's own layer class that
    `config.encoder` names.
    """

    def __init__(self, config: TiltConfig, layer_class: Any = None) -> None:
        layer_class = layer_class or _user_layer(config)

        def build_mixer(config: TiltConfig, index: int) -> nn.Module:
            if config.attention_every and (index + 1) % config.attention_every == 0:
                return SelfAttention(config, index)
            return PlainLayer(layer_class, config, index)

        super().__init__(config, build_mixer)
        if config.use_positions is None:
            self.use_positions = getattr(layer_class, "use_positions", True)


def _user_layer(config: TiltConfig) -> Any:
    """Return the user's own layer class that `config.encoder` names.

    Under `trust_remote_code=True`, the user has trusted the checkpoint's code, so its copy of the
    class is loaded. Otherwise the user must have passed the class to `register_layer`.

    Raises:
        ValueError: If the class is not available.
    """
    name = config.encoder
    if name not in USER_CLASSES:
        if not _IS_REMOTE_CODE:
            raise ValueError(
                f"This model uses the custom layer {name}, which is not registered. If you trust "
                f"the code in the checkpoint's folder {CODE_FOLDER}, load it with an Auto class "
                "and trust_remote_code=True. Otherwise, call tilt_hf.register_layer with that "
                "class first."
            )
        checkpoint = Path(config.name_or_path)
        if not checkpoint.is_dir():
            commit = getattr(config, "_commit_hash", None)
            pattern = f"{CODE_FOLDER}/*"
            checkpoint = Path(
                snapshot_download(config.name_or_path, revision=commit, allow_patterns=pattern)
            )
        load_stored_class(name, checkpoint)
    return USER_CLASSES[name].definition
