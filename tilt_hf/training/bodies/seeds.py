"""torch's random streams, one for each purpose and step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tilt_hf.seeding import derive_seed


@contextmanager
def seeded(seed: int, purpose: str) -> Iterator[None]:
    """torch's CPU generator on a stream of its own. The caller's stream is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, purpose))
        yield


def seed_step(seed: int, step: int, rank: int) -> None:
    """Give an update its own dropout stream, so that resuming needs no saved random state."""
    # `torch.manual_seed` would format a traceback for each kind of device that is not in use.
    stream = derive_seed(seed, "dropout", step, rank)
    torch.default_generator.manual_seed(stream)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(stream)
