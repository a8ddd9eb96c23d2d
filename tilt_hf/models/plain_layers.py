"""An encoder around a plain layer: any module that maps [batch, length, width] to the same.

The layer takes the place of attention. The encoder supplies the positions, the norms, the residual
connections and the feed-forward blocks, and it keeps padding and other sentences out of the layer.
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

SUPPLIED_OPTIONS = ("layer_idx", "bidirectional")  # to a layer whose constructor names them
_IS_REMOTE_CODE = __name__.startswith("transformers_modules.")


class PlainLayer(nn.Module):
    """Calls `layer` on rectangular batches, with one sentence in each row."""

    runs_per_group = True  # see `Packing`

    def __init__(self, layer_class: Any, config: TiltConfig, index: int) -> None:
        super().__init__()
        accepted = inspect.signature(layer_class).parameters
        supplied = zip(SUPPLIED_OPTIONS, (index, config.bidirectional), strict=True)
        options = {name: value for name, value in supplied if name in accepted}
        # `from_pretrained` builds a model with no memory, and fills in only what was saved. So the
        # layer is built for real, and the buffers that are not saved are kept to put back.
        with torch.device("cpu"):
            self.layer = layer_class(config.hidden_size, **options, **config.encoder_options or {})
        for module in self.layer.modules():
            for name, value in list(vars(module).items()):
                if isinstance(value, Tensor):  # as a buffer, it moves with the model
                    delattr(module, name)
                    module.register_buffer(name, value.detach(), persistent=False)
        for tensor in (*self.layer.parameters(), *self.layer.buffers()):
            if nn.parameter.is_lazy(tensor):
                raise ValueError("a lazy module has no size yet. Give it the width of its input.")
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
            # The padding is an ordinary vector. A layer that normalised zeros would divide by zero.
            rows = group.pad(part).where(group.real[..., None], part[0].detach())
            mixed.append(group.unpad(self.run(rows, group.real)))
        return torch.cat(mixed) if len(mixed) > 1 else mixed[0]

    def run(self, rows: Tensor, is_real: Tensor) -> Tensor:
        """Run the layer on rows that are padded on the right, where `is_real` is false."""
        if self.takes_mask:
            return self.layer(rows, attention_mask=is_real)
        if self.is_causal:  # so no real token sees the padding
            return self.layer(rows)
        lengths, output = is_real.sum(1), torch.zeros_like(rows)
        for length in lengths[lengths > 0].unique().tolist():
            chosen = (lengths == length).nonzero()[:, 0]
            output[chosen, :length] = self.layer(rows[chosen, :length]).to(output.dtype)
        return output


class PlainLayerEncoder(TransformerEncoder):
    """A Transformer with `layer_class` in place of attention, or else the user's layer."""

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
    """Return the class of the layer that `config` names.

    Under `trust_remote_code=True`, the user has trusted the checkpoint's code, so its copy of the
    class is loaded. Otherwise the class must have been registered.

    Raises:
        ValueError: If the class is not available.
    """
    name = config.encoder
    if name not in USER_CLASSES:
        if not _IS_REMOTE_CODE:
            raise ValueError(
                f"This model needs the user's layer {name}. If you trust the code in its folder "
                f"{CODE_FOLDER}, pass trust_remote_code=True to an Auto class. Or else call "
                "tilt_hf.register_layer with that class first."
            )
        checkpoint = Path(config.name_or_path)
        if not checkpoint.is_dir():
            commit, pattern = getattr(config, "_commit_hash", None), f"{CODE_FOLDER}/*"
            checkpoint = Path(
                snapshot_download(config.name_or_path, revision=commit, allow_patterns=pattern)
            )
        load_stored_class(name, checkpoint)
    return USER_CLASSES[name].definition
