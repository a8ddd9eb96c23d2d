"""Parameters that hold several projections side by side, such as query, key and value."""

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
FusedParts = dict[str, list[tuple[Any, ...]]]  # by parameter, the index of each of its projections


def equal_parts(base: nn.Module, counts: dict[str, int]) -> FusedParts:
    """`counts` says how many projections follow each other in a parameter with that in its name."""
    return {
        name: [(rows,) for rows in torch.arange(len(parameter)).chunk(count)]
        for name, parameter in base.named_parameters()
        for word, count in counts.items()
        if word in name
    }


def torch_module_parts(base: nn.Module) -> FusedParts:
    """Return the gates of torch's recurrent modules, and the projections of its attention."""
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
    """Of the linear layers whose output the model cuts up before it computes anything with it.

    Each architecture lays its projections out in its own way: GPT-2 one after another, and GPT-NeoX
    head by head. So this runs the model once, and watches.
    """
    layers = {n: m for n, m in base.named_modules() if isinstance(m, nn.Linear | Conv1D)}
    tracer, modes = _Tracer(), {module: module.training for module in base.modules()}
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
    found: FusedParts = {}
    for name, parts in tracer.parts().items():
        is_transposed = isinstance(layers[name], Conv1D)
        found[f"{name}.weight"] = [(..., part) if is_transposed else (part,) for part in parts]
        found[f"{name}.bias"] = [(part,) for part in parts]
    return found


class _Tracer(TorchFunctionMode):
    """Gives each output a twin that holds its features' numbers, and rearranges the two alike."""

    def __init__(self) -> None:
        super().__init__()
        self.followed: dict[int, tuple[str, Tensor, Tensor]] = {}  # its layer, itself, its twin
        self.widths: dict[str, int] = {}
        self.cuts: dict[str, list[Tensor]] = defaultdict(list)
        self.used_whole: set[str] = set()

    def follow(self, layer: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            self.widths[layer] = output.shape[-1]
            twin = torch.arange(output.shape[-1]).expand(output.shape).contiguous()
            self.followed[id(output)] = layer, output, twin

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        results = result if isinstance(result, tuple | list) else [result]
        if not (results and isinstance(results[0], Tensor)):
            return result
        is_followed = bool(args) and id(args[0]) in self.followed
        if is_followed and name in _REARRANGING | _SHAPE_PRESERVING:
            layer, _, twin = self.followed[id(args[0])]
            if name in _REARRANGING:
                twin = func(twin.contiguous().to(args[0].device), *args[1:], **kwargs or {})
            twins = twin if isinstance(twin, tuple | list) else [twin]
            for made, own in zip(results, twins, strict=True):
                if len(features := own.cpu().unique()) < self.widths[layer]:
                    self.cuts[layer].append(features)
                else:
                    self.followed[id(made)] = layer, made, own
        else:
            self.used_whole |= {self.followed[id(a)][0] for a in args if id(a) in self.followed}
        return result

    def parts(self) -> dict[str, list[Tensor]]:
        """Features are of one part if every cut takes all of them or none."""
        found = {}
        for layer, cuts in self.cuts.items():
            if layer not in self.used_whole:  # a rotary embedding cuts up a query that it also uses
                features = torch.arange(self.widths[layer])
                taken = torch.stack([torch.isin(features, cut) for cut in cuts], 1)
                kinds = taken.unique(dim=0, return_inverse=True)[1]
                found[layer] = sorted((features[kinds == k] for k in kinds.unique()), key=min)
        return found


def holds_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def stacked_experts(base: nn.Module) -> FusedParts:
    """Of the parameters that hold a projection, or two, for every expert."""
    found: FusedParts = {}
    for prefix, module in base.named_modules():
        if holds_experts(module):
            own = dict(module.named_parameters(recurse=False))
            for name, parameter in own.items():
                halves = _gate_and_up(module, parameter) if "gate_up" in name else [()]
                experts = range(len(parameter)) if parameter.ndim > 1 else ()
                found[f"{prefix}.{name}"] = [(e, *half) for e in experts for half in halves]
    return {name: indices for name, indices in found.items() if indices}


def _gate_and_up(experts: nn.Module, parameter: Tensor) -> list[tuple[Any, ...]]:
    is_last = parameter.ndim == 2 or getattr(experts, "is_transposed", False)
    half = parameter.shape[-1 if is_last else 1] // 2
    halves = [slice(0, half), slice(half, None)]
    if not getattr(experts, "is_concatenated", True):
        halves = [slice(0, None, 2), slice(1, None, 2)]
    return [(..., part) if is_last else (part,) for part in halves]
