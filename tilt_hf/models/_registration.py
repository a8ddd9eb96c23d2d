"""Lets the `Auto` classes find our models after a plain `import tilt_hf`, which stays light.

`transformers` has no entry point for other packages' models. So when it loads its table of configs,
each of our model types gets a stand-in there. The first use of a stand-in imports the models, which
replace it. Checkpoints do not carry this file.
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
    """Add the stand-ins now if the table is loaded, and otherwise as soon as it is."""
    if hasattr(sys.modules.get(_TABLE_MODULE), "AutoConfig"):
        _add_stand_ins(sys.modules[_TABLE_MODULE])
    else:
        sys.meta_path.insert(0, _TableWatcher())


def _add_stand_ins(table_module: ModuleType) -> None:
    def real_class(stand_in: type) -> Any:
        return getattr(importlib.import_module("._auto", __package__), stand_in.__name__)

    def build(stand_in: type, *args: Any, **kwargs: Any) -> Any:
        return real_class(stand_in)(*args, **kwargs)

    def from_dict(stand_in: type, *args: Any, **kwargs: Any) -> Any:
        return real_class(stand_in).from_dict(*args, **kwargs)

    methods = {"__module__": __name__, "__new__": build, "from_dict": classmethod(from_dict)}
    for model_type, name in _CONFIGS.items():
        if model_type not in table_module.CONFIG_MAPPING:
            bases = (table_module.PreTrainedConfig,)
            stand_in = type(name, bases, methods | {"model_type": model_type})
            table_module.AutoConfig.register(model_type, stand_in)


class _TableWatcher:
    """An import hook that changes nothing about the import, and acts once it has finished."""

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
            _add_stand_ins(module)
            sys.meta_path.remove(self)

        spec.loader.exec_module = execute_and_register
        return spec
