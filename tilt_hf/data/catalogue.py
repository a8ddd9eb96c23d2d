"""The generated datasets, by the name of their repository."""

from tilt_hf.data.configs import Config
from tilt_hf.data.language_config import LanguageConfig
from tilt_hf.data.nilm_config import NilmConfig
from tilt_hf.errors import unknown_name

DATASETS: dict[str, type[Config]] = {kind.repo: kind for kind in (LanguageConfig, NilmConfig)}


def dataset_of(config: str) -> type[Config]:
    for kind in DATASETS.values():
        if config in kind.names:
            return kind
    usual = [name for kind in DATASETS.values() for name in kind.usual]
    raise unknown_name("language or task", config, usual)
