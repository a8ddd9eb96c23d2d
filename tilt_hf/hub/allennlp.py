"""This module converts an ELMo model from AllenNLP's files to a `transformers` checkpoint."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tilt_hf.data.tokenizers import elmo_tokenizer
from tilt_hf.errors import TiltError, import_extra, require
from tilt_hf.models import ElmoConfig, ElmoModel
from tilt_hf.storage import Json


def convert_elmo(
    options: str | os.PathLike[str],
    weights: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
) -> ElmoModel:
    """Convert an ELMo model from AllenNLP's files, and save it with its tokenizer.

    Args:
        options: The path of AllenNLP's `options.json`.
        weights: The path of AllenNLP's `weights.hdf5`.
        output_dir: A new or empty folder to save the checkpoint in.

    Returns:
        The converted model, in evaluation mode.

    Raises:
        TiltError: If `output_dir` is not empty, `h5py` is not installed, a file cannot be read,
            or the weights do not match the options.

    Examples:
        >>> from tilt_hf import convert_elmo
        >>> model = convert_elmo("options.json", "weights.hdf5", "elmo")
    """
    folder = Path(output_dir).expanduser()
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} is not empty. Use a new or empty output_dir.",
    )
    h5py = import_extra("h5py", "elmo", "Converting ELMo")
    try:
        model = ElmoModel(_config(json.loads(Path(options).read_text(encoding="utf-8"))))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise TiltError(f"Cannot read {options} as ELMo's options.json ({error!r}).") from error
    try:
        with h5py.File(weights, "r") as file:
            model.load_state_dict(dict(_tensors(file, model.config)))
    except (OSError, KeyError, RuntimeError) as error:
        raise TiltError(
            f"{weights} does not hold the weights that {options} describes: {error}"
        ) from error
    model.save_pretrained(folder)
    elmo_tokenizer().save_pretrained(folder)
    return model.eval()


def _config(options: Json) -> ElmoConfig:
    lstm = options["lstm"]
    characters = options["char_cnn"]
    return ElmoConfig(
        hidden_size=lstm["projection_dim"],
        num_hidden_layers=lstm["n_layers"],
        intermediate_size=lstm["dim"],
        cell_clip=lstm["cell_clip"],
        projection_clip=lstm["proj_clip"],
        skip_connections=lstm["use_skip_connections"],
        character_size=characters["embedding"]["dim"],
        filters=characters["filters"],
        num_highway_layers=characters["n_highway"],
        activation=characters["activation"],
        max_word_length=characters["max_characters_per_token"],
    )


def _tensors(file: Any, config: ElmoConfig) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each parameter's name and value from AllenNLP's HDF5 file.

    The file has TensorFlow's layout, `x @ W`, so its matrices are transposed.
    """

    def read(*names: str) -> torch.Tensor:
        return torch.cat([torch.from_numpy(file[name][...]) for name in names], -1)

    yield "characters.embeddings.weight", read("char_embed")
    for index in range(len(config.filters)):
        yield (
            f"characters.convolutions.{index}.weight",
            read(f"CNN/W_cnn_{index}")[0].permute(2, 1, 0),
        )
        yield f"characters.convolutions.{index}.bias", read(f"CNN/b_cnn_{index}")
    for index in range(config.num_highway_layers):
        module = f"characters.highways.{index}"
        group = f"CNN_high_{index}"
        yield f"{module}.weight", read(f"{group}/W_transform", f"{group}/W_carry").T
        yield f"{module}.bias", read(f"{group}/b_transform", f"{group}/b_carry")
    yield "characters.projection.weight", read("CNN_proj/W_proj").T
    yield "characters.projection.bias", read("CNN_proj/b_proj")
    for direction in range(2):
        for layer in range(config.num_hidden_layers):
            module = f"encoder.directions.{direction}.{layer}"
            group = f"RNN_{direction}/RNN/MultiRNNCell/Cell{layer}/LSTMCell"
            from_input, from_state = read(f"{group}/W_0").chunk(2)
            yield f"{module}.from_input.weight", from_input.T
            yield f"{module}.from_input.bias", read(f"{group}/B")
            yield f"{module}.from_state.weight", from_state.T
            yield f"{module}.projection.weight", read(f"{group}/W_P_0").T
