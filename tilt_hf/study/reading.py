"""Reading a study's data ahead of its runs."""

from collections.abc import Iterable
from contextlib import suppress

from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.tasks import DOCUMENTS, PAIR_FILES, TABLE, TEXT, TREEBANK
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.documents.reading import Text
from tilt_hf.data.documents.store import HELD_OUT, SCORING, STREAMED, TRAINING, Documents
from tilt_hf.data.files.labelled import splits_to_prompt, splits_to_train
from tilt_hf.data.files.pairs import read_pairs
from tilt_hf.data.files.resolve import ReadOptions
from tilt_hf.data.files.treebank import treebank_reader
from tilt_hf.data.pretraining.sources import open_source
from tilt_hf.errors import TiltError
from tilt_hf.notes import note
from tilt_hf.study.plan import Job
from tilt_hf.synthetic.registry import is_language


def read_data(jobs: Iterable[Job]) -> None:
    """Read each dataset once, which fills the caches and notes its splits."""
    seen = set()
    for job in jobs:
        settings = job.config()
        key = repr({name: value for name, value in job.settings.items() if name != "seed"})
        if isinstance(settings, TransferConfig):
            reading = ReadOptions.of(settings), settings.num_documents, settings.held_out
            key = repr((settings.data, settings.task_spec.name, reading))
        if key not in seen:
            seen.add(key)
            with suppress(TiltError):  # its own run will fail, and say why
                _read(settings)


def _read(settings: PretrainConfig | TransferConfig) -> None:
    if isinstance(settings, PretrainConfig):
        for said in () if is_language(settings.source) else open_source(settings).notes:
            note(said)
        return
    data, options, task = settings.data, ReadOptions.of(settings), settings.task_spec
    if task.data_format in (TEXT, DOCUMENTS):
        purpose = TRAINING if task.trains else HELD_OUT if settings.held_out else SCORING
        streamed = (settings.num_documents or STREAMED) if task.trains else 0
        Documents(Text.find(data, options), purpose, streamed)
    elif task.data_format is TABLE and task.trains:
        splits_to_train(data, options)
    elif task.data_format is TABLE:
        splits_to_prompt(data, options, settings.held_out)
    elif task.data_format is TREEBANK:
        treebank_reader(data, options).for_training()
    elif task.data_format is PAIR_FILES:
        read_pairs(data, options)
