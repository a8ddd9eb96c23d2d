"""Looks up a generated dataset by its own name, or by the name of one of its configs.

There are two: `artlang` has the artificial languages, and `nilm` has the classification tasks.
"""

from tilt_hf.data.generated.artlang import LanguageConfig
from tilt_hf.data.generated.config import GeneratedConfig
from tilt_hf.data.generated.nilm import NilmConfig
from tilt_hf.errors import unknown_name
from tilt_hf.synthetic.contract import loads_as_task
from tilt_hf.synthetic.registry import is_language

DATASETS: dict[str, type[GeneratedConfig]] = {
    kind.repo: kind for kind in (LanguageConfig, NilmConfig)
}


def dataset_class_for(config: str) -> type[GeneratedConfig]:
    if loads_as_task(config):
        return NilmConfig
    if is_language(config):
        return LanguageConfig
    published_names = [name for kind in DATASETS.values() for name in kind.published_names]
    raise unknown_name("language or task", config, published_names)
