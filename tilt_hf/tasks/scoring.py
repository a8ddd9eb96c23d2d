"""Scoring in evaluation mode, with the work shared among the processes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from accelerate.utils import gather_object

Item = TypeVar("Item")


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


def shared(work: Callable[[Any], Item], jobs: Sequence[Any]) -> list[Item]:
    """`work` on each job, once, shared among the processes. Each gets all results, in order."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return [work(job) for job in jobs]
    mine = range(torch.distributed.get_rank(), len(jobs), torch.distributed.get_world_size())
    done = dict(gather_object([(index, work(jobs[index])) for index in mine]))
    return [done[index] for index in range(len(jobs))]
