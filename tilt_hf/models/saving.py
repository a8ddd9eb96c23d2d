"""Checkpoints that carry their own code."""

import os
import shutil
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedModel

_ENTRY = "modeling_tilt"  # the module that a checkpoint's `auto_map` points at


class ModelWithCode(PreTrainedModel):
    """Saves this folder's code too, so that `trust_remote_code=True` works without tilt_hf."""

    base_classes: ClassVar[dict[str, str]]  # the config and the bare model, by their Auto classes
    remote_classes: ClassVar[dict[str, str]] = {}  # this head, by its Auto class

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
    ) -> None:
        classes = self.base_classes | self.remote_classes
        self.config.auto_map = {auto: f"{_ENTRY}.{name}" for auto, name in classes.items()}
        super().save_pretrained(save_directory, *args, **kwargs)
        if kwargs.get("is_main_process", True) and Path(save_directory, "config.json").is_file():
            sources = [
                p for p in sorted(Path(__file__).parent.glob("[!_]*.py")) if p.stem != _ENTRY
            ]
            for source in sources:
                shutil.copyfile(source, Path(save_directory, source.name))
            # `transformers` may fetch only the files that the entry module imports by name.
            imports = "".join(f"from .{source.stem} import *\n" for source in sources)
            Path(save_directory, f"{_ENTRY}.py").write_text(imports, encoding="utf-8")
