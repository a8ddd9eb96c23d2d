"""This module defines the adapter for a user's own `PreTrainedModel` subclass.

The class does not need to be registered with an `Auto` class.
"""

import copy
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from tilt_hf.adapters.base import USER_MODEL, TaskHead, fix_base_model_prefix
from tilt_hf.adapters.transformers_model import TransformersAdapter
from tilt_hf.config.presets import Values
from tilt_hf.errors import require
from tilt_hf.models.user_classes import CODE_FOLDER, MAIN_MODULE, USER_CLASSES
from tilt_hf.user_code.failures import running_user_code
from tilt_hf.user_code.model_classes import register_class

_EXAMPLE = "docs/layers.md has an example."


def user_model_config(
    given: type | str, config: PreTrainedConfig | None = None
) -> PreTrainedConfig:
    """Register a user's model class with tilt_hf, and return a config that names the class.

    The result is a copy of `config`, or the class's default config if that is None.
    """
    name = register_class(given)
    model_class = USER_CLASSES[name].definition
    class_name = name.partition("@")[0]
    require(
        issubclass(model_class, PreTrainedModel),
        f"{class_name} is not a PreTrainedModel. If it is a single layer, pass it as the encoder "
        "setting instead.",
    )
    config_class = model_class.config_class
    is_stock = config_class is None or config_class.__module__.startswith("transformers.")
    stock_types = transformers.models.auto.configuration_auto.CONFIG_MAPPING_NAMES
    require(
        not is_stock and config_class.model_type and config_class.model_type not in stock_types,
        f"{class_name} needs a config_class with a model_type of its own. Otherwise its "
        f"checkpoints would load as another model. {_EXAMPLE}",
    )
    config = _instantiate(config_class) if config is None else copy.deepcopy(config)
    setattr(config, USER_MODEL, name)
    module = f"{CODE_FOLDER}/{MAIN_MODULE}"
    auto_class = "AutoModelForMaskedLM" if _is_masked(class_name) else "AutoModelForCausalLM"
    config.auto_map = {
        "AutoConfig": f"{module}.{config_class.__name__}",
        auto_class: f"{module}.{class_name}",
    }
    return config


def _is_masked(class_name: str) -> bool:
    return class_name.endswith("ForMaskedLM")


def _instantiate(user_class: type, *arguments: object, **keywords: object) -> Any:
    with running_user_code(f"Building {user_class.__name__} fails"):
        return user_class(*arguments, **keywords)


class UserModelAdapter(TransformersAdapter, model_type=USER_MODEL):
    """The adapter for a user's own language model class, which has no heads for other tasks."""

    can_take_lora = False

    @property
    def lm_class(self) -> type[PreTrainedModel]:
        return USER_CLASSES[getattr(self.config, USER_MODEL)].definition

    @property
    def bare_class(self) -> type[PreTrainedModel]:  # type: ignore[override]
        return self.lm_class

    @property
    def objective(self) -> str:
        super().objective  # noqa: B018, since it refuses a config that lacks the usual sizes
        return "mlm" if _is_masked(self.lm_class.__name__) else "clm"

    def code_digest(self) -> str | None:
        return getattr(self.config, USER_MODEL)

    def head_class(self, task: type[TaskHead]) -> type[PreTrainedModel] | None:
        return self.lm_class if task.is_lm else None

    def build(self, task: type[TaskHead], **values: Any) -> PreTrainedModel:
        return UserModelAdapter(self.with_overrides(**values)).build_lm()

    def build_lm(self) -> PreTrainedModel:
        return fix_base_model_prefix(_instantiate(self.lm_class, self.config).float())

    def reshape(self, shape: Values) -> PreTrainedConfig:
        """Return a newly constructed config with the sizes in `shape`.

        Calling the constructor again updates the values that it derives from those sizes.
        """
        config_class = type(self.config)
        current = self.config.to_dict()
        defaults = config_class().to_dict()
        for name in shape:
            require(
                hasattr(self.config, name),
                f"{config_class.__name__} has no {name} to set. Leave that setting out.",
            )
        changed = {k: v for k, v in current.items() if k not in defaults or v != defaults[k]}
        renamed = {config_class.attribute_map.get(name, name): v for name, v in shape.items()}
        return (
            _instantiate(config_class, **changed | renamed) if shape else copy.deepcopy(self.config)
        )
