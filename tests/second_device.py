"""A device that is not `cpu` and needs no GPU. It counts what a training step would cost on one.

It is torch's Python-only PrivateUse1 backend. Its tensors live on `second:0`, in the host's memory,
and each operator runs the CPU's kernel on them. As on CUDA, a stray CPU tensor, `.numpy()` and a
CPU generator fail, autocast follows CUDA's lists, and fp16 has a `GradScaler`. As on a Mac's GPU,
float64 fails. Importing this module changes torch for good, so it needs a process of its own.

A launch is an operator that is neither a view nor an allocation. An LSTM and an attention count as
one in each direction. A wait is a read-back, a shape that depends on data, or a blocking copy from
the host.
"""

import os
import re
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

NAME, aten, Tensor, Key = "second", torch.ops.aten, torch.Tensor, torch._C.DispatchKey
FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_", "resize_"}
WAITS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount"}
WAITS |= {"unique_dim", "unique_consecutive"}
PLANNED = {"mm", "addmm", "addmm_", "bmm", "lstm", "scaled_dot_product_attention"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
launches, waits, steps = Counter(), Counter(), []
sizes, shapes = [], set()  # of this step's products and attention, and those of each step so far


class Backend(backend_registration._DummyBackendModule):
    """Random numbers come from the CPU's generator."""

    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    get_rng_state = staticmethod(lambda *_: torch.get_rng_state())
    set_rng_state = empty_cache = synchronize = set_device = staticmethod(lambda *_: None)


backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
torch.autograd.set_multithreading_enabled(False)
DEVICE, CPU, CPU_KEY = torch.device(NAME, 0), torch.device("cpu"), torch._C.DispatchKeySet(Key.CPU)


def relabel(tensor, device, into=None):
    """The same memory, as a tensor on `device`."""
    old = tensor.untyped_storage()
    if device == CPU:
        new, into = getattr(old, "host", torch.UntypedStorage()), torch.empty(0, dtype=tensor.dtype)
    else:
        new = torch._C._construct_storage_from_data_pointer(old.data_ptr(), device, old.nbytes())
        new.host = old
        into = torch._C._acc.create_empty_tensor((0,), tensor.dtype) if into is None else into
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    aten.set_.source_Storage_storage_offset.redispatch(CPU_KEY, into, new, *layout)
    return into


def wait(why):
    """Charged to the innermost line of tilt_hf, and to the library under it."""
    frame, library = sys._getframe(), ""
    while frame and "/tilt_hf/" not in (path := frame.f_code.co_filename):
        if not library and "site-packages/" in path and "/torch/_" not in path:
            library = f" > {path.split('site-packages/')[1]}:{frame.f_lineno}"
        frame = frame.f_back
    if not (frame and frame.f_code.co_name == "to_device"):  # On CUDA, that copy is pinned.
        ours = path.split("/tilt_hf/")[-1] if frame else ""
        waits[f"{why} at {ours}{library}"] += 1


def check(name, args, kwargs):
    """Refuse what CUDA refuses, and count."""
    given, target = tree_leaves((args, kwargs)), kwargs.get("device") or DEVICE
    if name in ("copy_", "_to_copy"):
        source, target = (args[1], args[0].device) if name == "copy_" else (args[0], target)
        is_async = kwargs.get("non_blocking") or args[2:] == (True,)
        if torch.is_tensor(source) and source.device.type != target.type and not is_async:
            wait("copy to the host" if target == CPU else "blocking copy from the host")
        given = []
    elif name in INDEXING:
        indices = [index for index in args[1] if index is not None]
        if any(index.is_cpu or index.dtype == torch.bool for index in indices):
            wait("a mask, or an index on the host")
        given = [args[0], *args[2:3]] + indices * args[0].is_cpu
    elif name in WAITS:
        wait(name)
    elif "mkldnn" in name or name.endswith("_for_cpu"):
        raise NotImplementedError(f"{name} is a kernel for the CPU alone")
    if any(torch.is_tensor(x) and x.is_cpu and x.ndim for x in given):
        raise RuntimeError(f"Expected all tensors to be on the same device in {name}, found cpu")
    if any(isinstance(x, torch.Generator) for x in given):
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    if name not in FREE | {"_local_scalar_dense"}:
        launches[name] += 1
    if name in PLANNED:
        sizes.append(tuple(tuple(x.shape) for x in given if torch.is_tensor(x)))


def kernel(op, *args, **kwargs):
    check(op.overloadpacket.__name__, args, kwargs)
    target, pairs = kwargs.get("device") or DEVICE, {}

    def to_host(tensor):
        host = tensor if tensor.is_cpu else relabel(tensor, CPU)
        pairs[id(host)] = host, tensor
        return host

    args, kwargs = tree_map_only(Tensor, to_host, (args, kwargs))
    if "device" in kwargs and target.type == NAME:
        kwargs["device"] = CPU
    with torch.autocast("cpu", enabled=False):
        if op.overloadpacket in (aten.mm, aten.addmm, aten.bmm) and args[0].dtype == torch.float16:
            out = kwargs.pop("out", None)  # summed in fp32, as cuBLAS does. A CPU's fp16 is slow
            result = op.overloadpacket(*(x.float() for x in args), **kwargs).half()
            result = result if out is None else out.copy_(result)
        else:
            result = op(*args, **kwargs)
    for host, tensor in pairs.values():
        if host.shape != tensor.shape or host.data_ptr() != tensor.data_ptr():  # it was resized
            relabel(host, DEVICE, into=tensor)
    if target.type == NAME and any(
        torch.is_tensor(x) and x.dtype == torch.float64 and x.ndim for x in tree_leaves(result)
    ):
        raise TypeError(f"This device has no float64, which {op} asks for")
    back = partial(relabel, device=DEVICE) if target.type == NAME else lambda tensor: tensor
    return tree_map_only(Tensor, lambda t: pairs[id(t)][1] if id(t) in pairs else back(t), result)


library = torch.library.Library("aten", "IMPL")
has = torch._C._dispatch_has_kernel_for_dispatch_key
for full in torch._C._dispatch_get_all_op_names():
    if full.startswith("aten::") and (
        has(full, "CPU") or not has(full, "CompositeImplicitAutograd")
    ):
        name, _, overload = full[6:].partition(".")
        op = getattr(getattr(aten, name), overload or "default")
        is_view = op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view"
        if name == "_pack_padded_sequence":  # it takes and gives sizes on the host
            continue
        if name in ("resize_", "resize_as_") or not (is_view or name == "is_set_to"):
            library.impl(op, partial(kernel, op), "PrivateUse1")
        elif has(full, "CPU"):  # views touch no memory, so the CPU's code serves as it is
            library.impl(op, partial(op.redispatch, CPU_KEY), "PrivateUse1")


class Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device, name):
        ctx.device, ctx.name = tensor.device, name
        return relabel(tensor, device)

    @staticmethod
    def backward(ctx, gradient):
        launches.update([f"{ctx.name}_backward"] if ctx.name else [])
        return relabel(gradient, ctx.device), None, None


def fused(op, *args, **kwargs):
    """What is one kernel on CUDA, and many on an unknown device."""
    check(name := op.overloadpacket.__name__, args, kwargs)
    args, kwargs = tree_map_only(Tensor, lambda t: Move.apply(t, CPU, None), (args, kwargs))
    names = iter([name])
    with torch.autocast("cpu", enabled=False):
        result = op(*args, **kwargs)
    return tree_map_only(Tensor, lambda t: Move.apply(t, DEVICE, next(names, None)), result)


for op in (aten.lstm.input, aten.scaled_dot_product_attention.default):
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        library.impl(op, partial(fused, op), key)


def autocast(op, policy, *args, **kwargs):
    floats = [x for x in tree_leaves(args) if torch.is_tensor(x) and x.is_floating_point()]
    dtype = {"LOWER_PRECISION_FP": torch.get_autocast_dtype(NAME), "RNN": torch.float16}.get(policy)
    if policy == "PROMOTE" and all(x.dtype != torch.float32 for x in floats):
        floats = []
    cast = {id(x) for x in floats if not x.is_cpu and x.dtype != torch.float64}
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(Key.AutocastPrivateUse1)):
        to = lambda x: x.to(dtype or torch.float32) if id(x) in cast else x  # noqa: E731
        args, kwargs = tree_map_only(Tensor, to, (args, kwargs))
        return op(*args, **kwargs)


# CUDA's lists come from torch's own header. cuDNN's LSTM is fp16 under any autocast.
everything = torch.library.Library("_", "IMPL")
everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
policies = {aten.lstm.input: "RNN"}
for policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
    block = header.split(f"#define AT_FORALL_{policy}(_)")[1].split("\n\n")[0]
    for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", block):
        policies[getattr(getattr(aten, name), overload or "default")] = policy
for op, policy in policies.items():
    library.impl(op, partial(autocast, op, policy), "AutocastPrivateUse1")


def set_item(tensor, index, value, original=Tensor.__setitem__):
    """For a CUDA tensor, `x[ids] = 0` makes the number on the host, and copies it with a wait."""
    ids = [i for i in tree_leaves(index) if torch.is_tensor(i) and i.dtype != torch.bool]
    if tensor.device == DEVICE and ids and not torch.is_tensor(value):
        wait("x[ids] = number")
    original(tensor, index, value)


def parse_to(*args, original=torch._C._nn._parse_to, **kwargs):
    device, *rest = original(*args, **kwargs)
    return DEVICE if device and device.type == "cuda" else device, *rest


def convert(module, *args, original=torch.nn.Module._apply, **kwargs):
    """`to` keeps each Parameter, and so the ties between them, as it does on CUDA."""
    before = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        return original(module, *args, **kwargs)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(before)


# From here on: make tilt_hf, accelerate and transformers take this device for a GPU.
os.environ["ACCELERATE_TORCH_DEVICE"] = str(DEVICE)
Tensor.__setitem__, Tensor.pin_memory, torch._C._nn._parse_to = set_item, Tensor.clone, parse_to
torch.nn.Module._apply, torch.accelerator.empty_cache = convert, lambda: None
torch.cuda.get_device_name = lambda *_: NAME
torch.cuda.is_bf16_supported = lambda **_: True
torch.cuda.get_device_properties = lambda _: SimpleNamespace(total_memory=80e9)

import accelerate.accelerator  # noqa: E402
import transformers.training_args  # noqa: E402

from tilt_hf.training import devices  # noqa: E402

devices.usable_gpus = lambda: 1
accelerate.accelerator.get_grad_scaler = lambda *_, **kwargs: torch.amp.GradScaler(NAME, **kwargs)
transformers.training_args.is_torch_bf16_gpu_available = lambda: True
# accelerate 1.15 allows fp16 only on the devices in a tuple that is local to this function.
construct = accelerate.accelerator.Accelerator.__init__
construct.__code__ = construct.__code__.replace(
    co_consts=tuple(
        (*constant, NAME) if isinstance(constant, tuple) and "sdaa" in constant else constant
        for constant in construct.__code__.co_consts
    )
)
accelerate.accelerator.is_bf16_available = lambda *_: True

from tilt_hf.training.engine.cycle import TrainingCycle  # noqa: E402


def begin_step(cycle, *args, original=TrainingCycle.begin_step):
    """A step lasts until the next one begins. Those that log, validate or save are left out."""
    if getattr(cycle, "has_begun", False) and not any(cycle.due):
        steps.append((launches.copy(), waits.copy()))
        shapes.add(tuple(sizes))
    cycle.has_begun = True
    launches.clear(), waits.clear(), sizes.clear()
    original(cycle, *args)


TrainingCycle.begin_step = begin_step


def last_step():
    """The launches and the waits of the last training step that did nothing else.

    And the number of shapes that such steps have had since the last call.
    """
    (ran, waited), count = steps[-1], len(shapes)
    steps.clear(), shapes.clear()
    return ran.total(), dict(waited), count
