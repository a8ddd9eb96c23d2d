"""What only the main process of a launch does."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from tilt_hf.errors import TiltError

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


def on_main(work: Callable[[], Result]) -> Result:
    """Run `work` in the main process alone. Every process gets its result, or its refusal."""
    state = PartialState()
    if state.num_processes == 1:
        return work()
    outcome: list[Any] = [None]
    if state.is_main_process:
        try:
            outcome = [work()]
        except TiltError as error:
            outcome = [TiltError(str(error))]
    broadcast_object_list(outcome)
    if isinstance(outcome[0], TiltError):
        raise outcome[0]
    return outcome[0]


def announce(notes: list[str]) -> None:
    """Say now what the results will note."""
    if PartialState().is_main_process:
        for note in notes:
            logger.warning(note)
