"""Making, finding and identifying the encoder that a run starts from."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import PreTrainedModel

from tilt_hf import models
from tilt_hf.errors import TiltError, require
from tilt_hf.models import TiltConfig, TiltModel
from tilt_hf.runs.folder import RunFolder
from tilt_hf.seeding import derive_seed
from tilt_hf.training import stock
from tilt_hf.training.progress import without_library_noise

_BODY = {
    "transformer": ("num_attention_heads", "intermediate_size"),
    "lstm": ("lstm_hidden_size",),
}


def build_config(**values: Any) -> TiltConfig:
    try:
        return TiltConfig(**values)
    except ValueError as error:
        raise TiltError(str(error)) from error


def body_of(config: Any) -> dict[str, Any]:
    """The part of a config that fixes what the body computes."""
    if isinstance(config, TiltConfig):
        names = (
            "encoder",
            "hidden_size",
            "num_hidden_layers",
            *_BODY[config.encoder],
            "bidirectional",
        )
        return {name: getattr(config, name) for name in names}
    sizes = (
        "hidden_size",
        "num_hidden_layers",
        "num_attention_heads",
        "intermediate_size",
        "vocab_size",
    )
    kind = {"encoder": config.model_type, "bidirectional": stock.objective_of(config) != "clm"}
    return kind | {name: getattr(config, name, None) for name in sizes}


def body_digest(model: Any) -> str:
    """Of our encoders' body, or of all that another model has under its head."""
    base = model.base_model
    return tensor_digest(
        dict((base.encoder if isinstance(base, TiltModel) else base).named_parameters())
    )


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


def read_config(folder: Path) -> Any:
    """The config of the checkpoint in `folder`. No code in the folder is run."""
    run = RunFolder(folder)
    require(
        run.is_finished or not run.is_started,
        f"The run in {folder} is unfinished. Run its command again, or use one of its "
        "checkpoint-N folders.",
    )
    require((folder / "config.json").is_file(), f"{folder} is not a checkpoint: no config.json.")
    try:
        # A config may name an attention kernel on the Hub, which `transformers` would then run.
        stored = json.loads((folder / "config.json").read_bytes())
        if any("_implementation" in key and "/" in str(stored[key]) for key in stored):
            raise ValueError("its config asks for a kernel from the Hub, which is code.")
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise TiltError(
            f"Cannot read the model in {folder}: {str(error).splitlines()[0]}"
        ) from error


def load_checkpoint(folder: Path, *, bare: bool = False) -> Any:
    """The model in `folder`, as the class that saved it, or with `bare` without its head."""
    config = read_config(folder)
    saved_as = (config.architectures or [""])[0]
    model_class: Any = getattr(models, saved_as, None) or getattr(transformers, saved_as, None)
    is_model = isinstance(model_class, type) and issubclass(model_class, PreTrainedModel)
    if bare or not is_model:
        model_class = TiltModel if isinstance(config, TiltConfig) else transformers.AutoModel
    try:
        with without_library_noise():
            model, report = model_class.from_pretrained(
                folder, config=config, dtype=torch.float32, output_loading_info=True
            )
    except (OSError, ValueError, RuntimeError, SafetensorError, UnpicklingError) as error:
        raise TiltError(f"Cannot load the checkpoint in {folder}: {error}") from error
    # `from_pretrained` fills missing weights at random, which would pass for pretrained ones.
    missing = sorted(report["missing_keys"])
    if any(name.startswith("pooler.") for name in missing):  # masked pretraining has no use for it
        model.pooler, missing = None, [name for name in missing if not name.startswith("pooler.")]
    require(not missing, f"The checkpoint in {folder} lacks weights: {', '.join(missing[:3])}.")
    return model


def load_for_inference(folder: Path) -> tuple[Any, Any]:
    """The model, on a GPU if there is one, and its tokenizer."""
    model = load_checkpoint(folder).to("cuda" if torch.cuda.is_available() else "cpu")
    return model, stock.load_tokenizer(folder)


def multiplied_parameters(model: Any) -> int:
    """Those that cost a token FLOP: all but the tables that are only looked up in."""
    tables = (module for module in model.modules() if isinstance(module, torch.nn.Embedding))
    output = getattr(model.get_output_embeddings(), "weight", None)
    return model.num_parameters() - sum(t.weight.numel() for t in tables if t.weight is not output)
