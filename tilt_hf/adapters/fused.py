"""This module finds the parameters that fuse several projections, such as query, key and value."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

_REARRANGING = {
    *("view", "reshape", "transpose", "permute", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("split", "split_with_sizes", "chunk", "unbind", "narrow", "__getitem__"),
}
_SHAPE_PRESERVING = {"contiguous", "to", "float", "type_as", "clamp"}
# This maps a parameter's name to one index expression for each of the projections in it.
FusedParts = dict[str, list[tuple[Any, ...]]]


def equal_parts(base: nn.Module, counts: dict[str, int]) -> FusedParts:
    """Return where each projection lies in parameters that join several of equal size.

    `counts` maps a substring of a parameter's name to its number of projections. For example,
    `{"query_key_value": 3}` splits each such parameter into thirds.
    """
    return {
        name: [(rows,) for rows in torch.arange(len(parameter)).chunk(count)]
        for name, parameter in base.named_parameters()
        for word, count in counts.items()
        if word in name
    }


def torch_module_parts(base: nn.Module) -> FusedParts:
    """Return the slices of torch's fused weights: one for each RNN gate or attention projection."""
    parts: FusedParts = {}
    for prefix, module in base.named_modules():
        counts = {}
        if isinstance(module, nn.RNNBase | nn.RNNCellBase):
            gates = len(next(module.parameters())) // module.hidden_size
            counts = {"_ih": gates, "_hh": gates}
        elif isinstance(module, nn.MultiheadAttention):
            counts = {"in_proj": 3}
        if counts:
            parts |= {
                f"{prefix}.{name}": rows for name, rows in equal_parts(module, counts).items()
            }
    return parts


def traced_parts(base: PreTrainedModel) -> FusedParts:
    """Find the linear layers that fuse several projections, and return each projection's slice.

    Each architecture orders its fused projections differently: GPT-2 stores them one after another,
    and GPT-NeoX head by head. So this runs the model once, and records how each output is split.
    """
    layers = {n: m for n, m in base.named_modules() if isinstance(m, nn.Linear | Conv1D)}
    tracer = _Tracer()
    modes = {module: module.training for module in base.modules()}
    ids = torch.arange(4, device=base.device)[None] % base.config.vocab_size
    with ExitStack() as hooks, torch.no_grad(), torch.random.fork_rng(devices=[]):
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(tracer.follow, name)))
        try:
            with tracer:
                base.eval()(input_ids=ids, attention_mask=torch.ones_like(ids))
        finally:
            for module, was_training in modes.items():
                module.training = was_training
    fused: FusedParts = {}
    for name, parts in tracer.parts().items():
        is_transposed = isinstance(layers[name], Conv1D)
        fused[f"{name}.weight"] = [(..., part) if is_transposed else (part,) for part in parts]
        fused[f"{name}.bias"] = [(part,) for part in parts]
    return fused


class _Tracer(TorchFunctionMode):
    """A torch function mode that records how the output of each linear layer is split.

    Each output gets a twin tensor that holds the index of each feature. Every reshape or slice of
    the output is also applied to the twin, which shows which features each piece contains.
    """

    def __init__(self) -> None:
        super().__init__()
        # This maps a tensor's id to the name of its layer, the tensor itself and its twin.
        self.followed: dict[int, tuple[str, Tensor, Tensor]] = {}
        self.widths: dict[str, int] = {}
        self.cuts: dict[str, list[Tensor]] = defaultdict(list)
        self.used_whole: set[str] = set()

    def follow(self, layer: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            self.widths[layer] = output.shape[-1]
            twin = torch.arange(output.shape[-1]).expand(output.shape).contiguous()
            self.followed[id(output)] = layer, output, twin

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        results = result if isinstance(result, tuple | list) else [result]
        if not (results and isinstance(results[0], Tensor)):
            return result
        is_followed = bool(args) and id(args[0]) in self.followed
        if is_followed and name in _REARRANGING | _SHAPE_PRESERVING:
            layer, _, twin = self.followed[id(args[0])]
            if name in _REARRANGING:
                twin = func(twin.contiguous().to(args[0].device), *args[1:], **kwargs or {})
            twins = twin if isinstance(twin, tuple | list) else [twin]
            for piece, piece_twin in zip(results, twins, strict=True):
                if len(features := piece_twin.cpu().unique()) < self.widths[layer]:
                    self.cuts[layer].append(features)
                else:
                    self.followed[id(piece)] = layer, piece, piece_twin
        else:
            self.used_whole |= {self.followed[id(a)][0] for a in args if id(a) in self.followed}
        return result

    def parts(self) -> dict[str, list[Tensor]]:
        """Return the feature indices of each projection, for each layer whose output was split.

        Two features belong to the same projection if no split ever separated them.
        """
        parts = {}
        for layer, cuts in self.cuts.items():
            # A rotary embedding splits a query that it also uses whole. That is one projection.
            if layer not in self.used_whole:
                features = torch.arange(self.widths[layer])
                taken = torch.stack([torch.isin(features, cut) for cut in cuts], 1)
                part_ids = taken.unique(dim=0, return_inverse=True)[1]
                parts[layer] = sorted((features[part_ids == k] for k in part_ids.unique()), key=min)
        return parts


def holds_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def stacked_experts(base: nn.Module) -> FusedParts:
    """Return each projection's slice, in parameters that stack all of a layer's experts.

    This applies to mixture-of-experts models.
    """
    fused: FusedParts = {}
    for prefix, module in base.named_modules():
        if holds_experts(module):
            parameters = dict(module.named_parameters(recurse=False))
            for name, parameter in parameters.items():
                halves = _gate_and_up(module, parameter) if "gate_up" in name else [()]
                experts = range(len(parameter)) if parameter.ndim > 1 else ()
                fused[f"{prefix}.{name}"] = [(e, *half) for e in experts for half in halves]
    return {name: indices for name, indices in fused.items() if indices}


def _gate_and_up(experts: nn.Module, parameter: Tensor) -> list[tuple[Any, ...]]:
    is_last = parameter.ndim == 2 or getattr(experts, "is_transposed", False)
    half = parameter.shape[-1 if is_last else 1] // 2
    halves = [slice(0, half), slice(half, None)]
    if not getattr(experts, "is_concatenated", True):
        halves = [slice(0, None, 2), slice(1, None, 2)]
    return [(..., part) if is_last else (part,) for part in halves]
