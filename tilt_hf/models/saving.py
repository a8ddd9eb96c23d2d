"""Checkpoints that carry their own code."""

import os
import shutil
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedModel
from transformers.dynamic_module_utils import get_relative_import_files


class ModelWithCode(PreTrainedModel):
    """Saves this folder's code too, so that `trust_remote_code=True` works without tilt_hf."""

    base_classes: ClassVar[dict[str, str]]  # the config and the bare model, by their Auto classes
    remote_classes: ClassVar[dict[str, str]] = {}  # this head, by its Auto class

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
    ) -> None:
        classes = self.base_classes | self.remote_classes
        self.config.auto_map = {auto: f"modeling_tilt.{name}" for auto, name in classes.items()}
        super().save_pretrained(save_directory, *args, **kwargs)
        if kwargs.get("is_main_process", True) and Path(save_directory, "config.json").is_file():
            entry = Path(__file__).with_name("modeling_tilt.py")
            for source in (entry, *map(Path, get_relative_import_files(entry))):
                shutil.copyfile(source, Path(save_directory, source.name))
