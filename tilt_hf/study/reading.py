"""Reads a study's datasets before its runs start."""

from collections.abc import Iterable
from contextlib import suppress

from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.tasks import LANGUAGE
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.files.resolve import ReadOptions
from tilt_hf.data.load import load_target, open_source
from tilt_hf.errors import TiltError, add_note
from tilt_hf.study.plan import Job
from tilt_hf.synthetic.registry import is_language


def read_data(jobs: Iterable[Job]) -> None:
    """Read each of the jobs' datasets once, to cache it on disk and to describe its splits."""
    seen = set()
    for job in jobs:
        settings = job.config()
        key = repr({name: value for name, value in job.settings.items() if name != "seed"})
        if isinstance(settings, TransferConfig):
            reading = ReadOptions.of(settings), settings.num_documents, settings.held_out
            key = repr((settings.data, settings.task_spec.name, reading))
        if key not in seen:
            seen.add(key)
            with suppress(TiltError):  # The run itself will fail later, and report the error.
                _read(settings)


def _read(settings: PretrainConfig | TransferConfig) -> None:
    if isinstance(settings, PretrainConfig):
        for note in () if is_language(settings.source) else open_source(settings).notes:
            add_note(note)
        return
    if settings.task_spec.data_format is not LANGUAGE:
        load_target(settings)
