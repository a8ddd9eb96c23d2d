"""This script takes the measurements for `test_loss_on_a_device.py`, in a separate process."""

import json

from tests import second_device  # isort: skip

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.models.tools import random_batch, small_model
from tilt_hf.models.loss import summed_loss, token_losses, unchunked_loss

TOKENS = 200
WIDTH = 15
WORDS = 101


class Watcher(TorchDispatchMode):
    """A dispatch mode that records which operators read all the logits, and the matrix sizes."""

    def __init__(self):
        super().__init__()
        self.readers = []
        self.sizes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        tensors = [
            tensor for tensor in tree_leaves(args) if torch.is_tensor(tensor) and not tensor.is_cpu
        ]
        if name in ("mm", "addmm", "addmm_"):
            self.sizes |= {size for tensor in tensors for size in tensor.shape}
        is_whole = any(tensor.numel() >= TOKENS * WORDS for tensor in tensors)
        if is_whole and not (function.is_view or name.startswith(("index", "new_"))):
            self.readers.append(name)
        return function(*args, **kwargs or {})


def measure(loss, dtype):
    """Return a loss's largest relative error, and the reads, sizes and GPU waits that it needed."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype).float() for shape in ((TOKENS, WIDTH), (WORDS, WIDTH))]
    inputs = [part.requires_grad_() for part in (*inputs, torch.zeros(WORDS))]
    logits = functional.linear(*inputs)
    words = torch.where(torch.rand(TOKENS) < 0.5, logits.argmax(1), torch.randint(WORDS, (TOKENS,)))
    words[::9] = -100
    plain = functional.cross_entropy(logits, words, reduction="sum")
    moved = [part.detach().to(second_device.DEVICE).requires_grad_() for part in inputs]
    words = words.to(second_device.DEVICE)
    second_device.waits.clear()
    with Watcher() as seen, torch.autocast(second_device.NAME, dtype, dtype != torch.float32):
        total = loss(*moved, words)
    waits = second_device.waits.total()
    ours = total, *torch.autograd.grad(total, moved)
    theirs = plain, *torch.autograd.grad(plain, inputs)
    errors = [(a.cpu() - b).norm() / b.norm() for a, b in zip(ours, theirs, strict=True)]
    taken = {"readers": seen.readers, "sizes": sorted(seen.sizes), "waits": waits}
    return {"error": max(errors).item()} | taken


def scores_agree():
    inputs = torch.randn(TOKENS, WIDTH), torch.randn(WORDS, WIDTH), torch.randn(WORDS)
    words = functional.linear(*inputs).argmax(1).index_fill(0, torch.arange(50), 0)
    here = token_losses(*inputs, words)
    there = token_losses(*(part.to(second_device.DEVICE) for part in (*inputs, words)))
    return there[0].cpu().allclose(here[0], atol=1e-4) and there[1].cpu().equal(here[1])


def generation_agrees(encoder):
    model = small_model(encoder, eos_token_id=None)
    batch = random_batch((3, 6), "left")
    del batch["labels"]
    here = model.generate(**batch, max_new_tokens=5, num_beams=2)
    batch = {name: part.to(second_device.DEVICE) for name, part in batch.items()}
    there = model.to(second_device.DEVICE).generate(**batch, max_new_tokens=5, num_beams=2)
    return there.cpu().equal(here)


def main():
    results = {
        f"{loss.__name__} {name}": measure(loss, getattr(torch, name))
        for loss in (summed_loss, unchunked_loss)
        for name in ("float32", "bfloat16", "float16")
    }
    results["agrees"] = [scores_agree(), *map(generation_agrees, ("transformer", "lstm"))]
    print(json.dumps(results))
