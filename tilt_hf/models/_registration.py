"""This module lets the `Auto` classes find tilt_hf's models without making the import slow.

`transformers` has no entry point through which another package can add models. So when it imports
its table of config classes, we register a placeholder class there for each of our model types. The
first use of a placeholder imports the real models, which replace it. This file is not copied into
checkpoints.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_TABLE_MODULE = "transformers.models.auto.configuration_auto"
_CONFIGS = {"tilt": "TiltConfig", "tilt_elmo": "ElmoConfig"}


def register_when_needed() -> None:
    """Make `AutoConfig` recognise tilt_hf's model types, without importing the models yet.

    It registers placeholder config classes, either now or as soon as `AutoConfig` is imported.
    """
    if hasattr(sys.modules.get(_TABLE_MODULE), "AutoConfig"):
        _add_placeholders(sys.modules[_TABLE_MODULE])
    else:
        sys.meta_path.insert(0, _TableWatcher())


def _add_placeholders(table_module: ModuleType) -> None:
    def real_class(placeholder: type) -> Any:
        return getattr(importlib.import_module("._auto", __package__), placeholder.__name__)

    def build(placeholder: type, *args: Any, **kwargs: Any) -> Any:
        return real_class(placeholder)(*args, **kwargs)

    def from_dict(placeholder: type, *args: Any, **kwargs: Any) -> Any:
        return real_class(placeholder).from_dict(*args, **kwargs)

    methods = {"__module__": __name__, "__new__": build, "from_dict": classmethod(from_dict)}
    for model_type, name in _CONFIGS.items():
        if model_type not in table_module.CONFIG_MAPPING:
            bases = (table_module.PreTrainedConfig,)
            placeholder = type(name, bases, methods | {"model_type": model_type})
            table_module.AutoConfig.register(model_type, placeholder)


class _TableWatcher:
    """An import hook that adds tilt_hf's model types to `AutoConfig` once that is imported.

    It changes nothing about the import itself.
    """

    def __init__(self) -> None:
        self.is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _TABLE_MODULE or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _add_placeholders(module)
            sys.meta_path.remove(self)

        spec.loader.exec_module = execute_and_register
        return spec
