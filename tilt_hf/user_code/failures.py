"""This module turns an exception in a user's code into an error that says where it happened."""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tilt_hf.errors import TiltError, is_out_of_memory, one_line_message

_NOT_THE_USERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
    str(Path(__file__).parents[1]),
    "<",
)


@contextmanager
def running_user_code(failure: str) -> Iterator[None]:
    """Turn any exception into a `TiltError` that starts with `failure` and names its line."""
    try:
        yield
    except Exception as error:
        if isinstance(error, TiltError) or is_out_of_memory(error):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
        location = (
            f" at {Path(user_frames[-1].filename).name}, line {user_frames[-1].lineno}"
            if user_frames
            else ""
        )
        raise TiltError(f"{failure}{location}: {one_line_message(error)}") from error
