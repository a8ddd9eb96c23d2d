"""Saves a user's model code in a checkpoint, and loads it again only if it is trusted."""

import os
from pathlib import Path

from transformers import PreTrainedModel

from tilt_hf.adapters import adapter_for
from tilt_hf.errors import TiltError, require
from tilt_hf.models.user_classes import CODE_FOLDER, USER_CLASSES, load_stored_class, stored_files
from tilt_hf.user_code.model_classes import require_same_package


def save_user_code(model: PreTrainedModel, folder: str | os.PathLike[str]) -> None:
    """Copy the code of your own layer into a folder that `save_pretrained` has written.

    `save_pretrained` leaves that code out, so that no other tool publishes it by accident. With the
    code, the folder loads anywhere under `trust_remote_code=True`. A run's folder already has it.

    Args:
        model: The model that was saved. Nothing is written unless it has a class of yours.
        folder: Where it was saved.

    Examples:
        >>> from tilt_hf import save_user_code
        >>> model.save_pretrained("my_model")
        >>> save_user_code(model, "my_model")
    """
    if name := adapter_for(model.config).user_class_name:
        USER_CLASSES[name].save(Path(folder))


def load_user_code(name: str, folder: Path | None, trust_code: bool) -> None:
    """Import the user's class `name` from the checkpoint in `folder`, unless it is registered."""
    if name in USER_CLASSES:
        return
    require(folder, f"This model needs the class {name}. Give it to tilt_hf.register_layer first.")
    assert folder is not None
    require(
        trust_code or not (folder / CODE_FOLDER).is_dir(),
        f"Loading this model would run the code in {folder / CODE_FOLDER}. If you trust it, pass "
        "--trust_code.",
    )
    try:
        require_same_package(stored_files(folder))
        load_stored_class(name, folder)
    except (ValueError, ImportError) as error:
        raise TiltError(f"Cannot load the model in {folder}: {error}") from error
