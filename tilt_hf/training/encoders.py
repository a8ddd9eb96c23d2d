"""Making, finding and identifying the encoder that a run starts from."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import PreTrainedTokenizerFast

from tilt_hf.errors import TiltError, require
from tilt_hf.models import TiltConfig, TiltModel, TiltPreTrainedModel
from tilt_hf.runs.folder import RunFolder
from tilt_hf.seeding import derive_seed
from tilt_hf.training.progress import without_library_bars

_BODY = {
    "transformer": ("num_attention_heads", "intermediate_size"),
    "lstm": ("lstm_hidden_size",),
}


def build_config(**values: Any) -> TiltConfig:
    try:
        return TiltConfig(**values)
    except ValueError as error:
        raise TiltError(str(error)) from error


def body_of(config: TiltConfig) -> dict[str, Any]:
    """The part of a config that fixes what the body computes."""
    names = ("encoder", "hidden_size", "num_hidden_layers", *_BODY[config.encoder], "bidirectional")
    return {name: getattr(config, name) for name in names}


@contextmanager
def seeded(seed: int, purpose: str) -> Iterator[None]:
    """torch's CPU generator on a stream of its own. The caller's stream is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, purpose))
        yield


def tensor_digest(tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def load_checkpoint(folder: Path) -> TiltPreTrainedModel:
    """The model in `folder`, as the class that saved it. No code in the folder is run."""
    run = RunFolder(folder)
    require(
        run.is_finished or not run.is_started,
        f"The run in {folder} is unfinished. Run its command again, or use one of its "
        "checkpoint-N folders.",
    )
    require((folder / "config.json").is_file(), f"{folder} is not a checkpoint: no config.json.")
    try:
        saved = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        model_type, architectures = saved.get("model_type"), saved.get("architectures") or []
    except (ValueError, AttributeError) as error:
        raise TiltError(f"{folder / 'config.json'} is damaged: {error}.") from error
    require(
        model_type == TiltConfig.model_type,
        f"{folder} holds a model of type {model_type!r}, not an encoder of tilt_hf.",
    )
    model_class = next((c for c in _model_classes() if c.__name__ in architectures), TiltModel)
    try:
        with without_library_bars():
            model, report = model_class.from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True
            )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise TiltError(f"Cannot load the checkpoint in {folder}: {error}") from error
    # `from_pretrained` fills missing weights at random, which would pass for a pretrained encoder.
    missing = sorted(report["missing_keys"])
    require(not missing, f"The checkpoint in {folder} lacks weights: {', '.join(missing[:3])}.")
    return model


def load_for_inference(folder: Path) -> tuple[Any, PreTrainedTokenizerFast]:
    """The model, on a GPU if there is one, and its tokenizer."""
    model = load_checkpoint(folder).to("cuda" if torch.cuda.is_available() else "cpu")
    require((folder / "tokenizer.json").is_file(), f"{folder} has no tokenizer.json.")
    return model, PreTrainedTokenizerFast.from_pretrained(folder)


def _model_classes(base: Any = TiltPreTrainedModel) -> Iterator[Any]:
    for child in base.__subclasses__():
        yield child
        yield from _model_classes(child)
