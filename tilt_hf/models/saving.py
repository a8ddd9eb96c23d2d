"""This module saves a model together with the source files that are needed to load it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedModel

from .encoders import get_encoder_spec

_ENTRY = "modeling_tilt"  # the module that a checkpoint's `auto_map` points at
_HUB_OPTIONS = ("commit_message", "create_pr", "private", "revision", "token")


def model_code(config: Mapping[str, Any]) -> dict[str, str]:
    """Return the source files that load a checkpoint without tilt_hf, as a dictionary by name.

    Args:
        config: The values of the checkpoint's `config.json`.
    """
    sources = {
        path.stem: path.read_text(encoding="utf-8")
        for path in Path(__file__).parent.glob("[!_]*.py")
        if path.stem != _ENTRY
    }
    classes = [target.rpartition(".")[2] for target in config["auto_map"].values()]
    definition = re.compile(rf"^class ({'|'.join(classes)})\b", re.MULTILINE)
    pending = [module for module, text in sources.items() if definition.search(text)]
    # The model imports these two kinds of module only when its config asks for them.
    if "encoder" in config:
        pending.append(
            get_encoder_spec(config["encoder"]).import_path.partition(":")[0].removeprefix(".")
        )
    if config.get("characters") is not None:
        pending.append("characters")
    needed = set()
    while pending:
        module = pending.pop()
        if module in sources and module not in needed:
            needed.add(module)
            pending += re.findall(r"^from \.(\w+) import", sources[module], re.MULTILINE)
    # `transformers` may fetch only the files that the entry module imports by name.
    entry = "".join(f"from .{module} import *\n" for module in sorted(needed))
    return {f"{module}.py": sources[module] for module in sorted(needed)} | {f"{_ENTRY}.py": entry}


class ModelWithCode(PreTrainedModel):
    """A model that saves its source code with its weights.

    Its checkpoints therefore load with `trust_remote_code=True` where tilt_hf is not installed.
    """

    base_classes: ClassVar[dict[str, str]]  # the config and the bare model, by their Auto classes
    remote_classes: ClassVar[dict[str, str]] = {}  # this head, by its Auto class

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Any] | None = None,
        push_to_hub: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Save the config and the weights as any model does, and the model's code beside them.

        The code of a user's own layer is left out, because tools such as `Trainer` publish what
        this saves. `tilt_hf.save_user_code` adds it.
        """
        classes = self.base_classes | self.remote_classes
        auto_map = {auto: f"{_ENTRY}.{name}" for auto, name in classes.items()}
        self.config.auto_map = dict(auto_map)
        # The base class would push to the Hub before the code is written.
        super().save_pretrained(save_directory, is_main_process, state_dict, False, *args, **kwargs)
        folder = Path(save_directory)
        if not (is_main_process and (folder / "config.json").is_file()):
            return
        # The base class changes `auto_map` for a model that was loaded as remote code.
        if self.config.auto_map != auto_map:
            self.config.auto_map = auto_map
            self.config.to_json_file(folder / "config.json")
        for name, text in model_code(self.config.to_dict()).items():
            (folder / name).write_text(text, encoding="utf-8")
        if push_to_hub:
            options = {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
            self.push_to_hub(kwargs.get("repo_id", folder.resolve().name), **options)
