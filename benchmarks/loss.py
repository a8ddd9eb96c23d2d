"""Times the output layer and its loss, forward and backward, against other implementations."""

import importlib.util
import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.measure import Options, Ratio, Work, rates
from tilt_hf.models.loss import summed_loss

TOKENS, WIDTH, WORDS = 3072, 300, 32_005
Loss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def rivals(device: str) -> dict[str, Loss]:
    def chunked(rows: int | None) -> Loss:
        sized = {"batch_chunk_size": rows, "chunking_method": None} if rows else {}
        options = torch.nn.LinearCrossEntropyOptions(**sized)
        return lambda hidden, weight, bias, words: functional.linear_cross_entropy(
            hidden, weight, words, linear_bias=bias, reduction="sum", options=options
        )

    def whole(hidden: Tensor, weight: Tensor, bias: Tensor, words: Tensor) -> Tensor:
        logits = functional.linear(hidden, weight, bias)
        return functional.cross_entropy(logits, words, reduction="sum")

    losses: dict[str, Loss] = {"whole logits": whole}
    if hasattr(functional, "linear_cross_entropy"):
        losses |= {
            "torch's chunked loss": chunked(None),
            "the same, 512 rows a chunk": chunked(512),
        }
    if device == "cuda" and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss(reduction="sum")
        losses["Liger"] = lambda hidden, weight, bias, words: liger(weight, hidden, words, bias)
    elif device == "cuda":
        print("The row against Liger needs `pip install liger-kernel`.", file=sys.stderr)
    return losses


def run(options: Options) -> Iterator[Ratio]:
    device = options.device
    shapes = ((TOKENS, WIDTH), (WORDS, WIDTH), (WORDS,))
    inputs = [(torch.randn(shape, device=device) / 4).requires_grad_() for shape in shapes]
    words, repeats = torch.randint(WORDS, (TOKENS,), device=device), 1 if device == "cpu" else 20

    def timed(loss: Loss, precision: str) -> Work:
        def work(_: int) -> int:
            for _ in range(repeats):
                with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
                    total = loss(*inputs, words)
                torch.autograd.grad(total, inputs)
            return repeats * TOKENS

        return work

    for precision in options.precisions():
        losses = {"ours": summed_loss} | rivals(device)
        speed = rates(options.rounds, **{k: timed(loss, precision) for k, loss in losses.items()})
        ours = speed.pop("ours")
        for name, theirs in speed.items():
            yield Ratio(f"output layer and loss, {precision}", name, ours, theirs, "tokens/s", 1)
