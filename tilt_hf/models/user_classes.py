"""This module stores the code of a user's own layer or model class in a checkpoint, and loads it.

A config names such a class as `Name@digest`, where the digest covers its code. A checkpoint can
therefore never be loaded with other code than it was trained with.
"""

import hashlib
import importlib.util
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

CODE_FOLDER = "user_code"  # the folder in a checkpoint that holds the user's code
MAIN_MODULE = "user_module"  # in that folder, the copy of the file that defines the class
_DIGEST_LENGTH = 16


@dataclass(frozen=True)
class UserClass:
    """A user's layer or model class, together with the source files that define it.

    Attributes:
        definition: The class itself.
        files: The content of its file and of the user's modules that the file imports, by their
            paths in `CODE_FOLDER`. It is empty for a class from a notebook or a running script.
    """

    definition: Any
    files: Mapping[str, bytes]

    def save(self, checkpoint: Path) -> None:
        """Write the code into the folder of a checkpoint."""
        for name, content in self.files.items():
            path = checkpoint / CODE_FOLDER / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


# These are the classes that this process has been allowed to load, by their names in configs.
USER_CLASSES: dict[str, UserClass] = {}


def versioned_name(class_name: str, files: Mapping[str, bytes]) -> str:
    """Return `Name@digest`, the name by which a config refers to a user's layer or model class.

    The digest is a hash of the class's source `files`, so editing them changes the name.
    """
    digest = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()
    return f"{class_name}@{digest[:_DIGEST_LENGTH]}"


def stored_files(checkpoint: Path) -> dict[str, bytes]:
    """Read the source files of a user's own class from a checkpoint, without running them."""
    folder = checkpoint / CODE_FOLDER
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.py")}


def load_stored_class(name: str, checkpoint: Path) -> None:
    """Run the code that a checkpoint holds, and register its class.

    Raises:
        ValueError: If the checkpoint has no code, or not the code that it was trained with.
    """
    class_name, _, digest = name.partition("@")
    files = stored_files(checkpoint)
    if not files:
        raise ValueError(
            f"This checkpoint does not hold the code of its custom class {class_name}. If that "
            "class is a layer, pass it as encoder or to tilt_hf.register_layer, with the same "
            "code that the model was trained with. If it is a whole model, load the checkpoint "
            "with that class's from_pretrained."
        )
    if versioned_name(class_name, files) != name:
        raise ValueError(
            f"The code in {checkpoint / CODE_FOLDER} has changed since the model was trained. "
            "Restore the original files to load this checkpoint."
        )
    folder = checkpoint / CODE_FOLDER
    module_name = f"_tilt_hf_stored_{digest}"
    spec: Any = importlib.util.spec_from_file_location(
        module_name, folder / f"{MAIN_MODULE}.py", submodule_search_locations=[str(folder)]
    )
    sys.modules[module_name] = module = importlib.util.module_from_spec(spec)
    # Other code in this process may have modules with the same names as the checkpoint's helpers.
    packages = {PurePosixPath(path).parts[0].removesuffix(".py") for path in files}
    hidden_modules = _remove_modules(packages)
    dont_write_bytecode = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(folder))
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = dont_write_bytecode
        _remove_modules(packages)
        sys.modules.update(hidden_modules)
    USER_CLASSES[name] = UserClass(getattr(module, class_name), files)


def _remove_modules(packages: set[str]) -> dict[str, Any]:
    names = [name for name in sys.modules if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}
