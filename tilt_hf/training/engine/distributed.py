"""A model in training and its optimizer, saved in one form under any number of processes.

A checkpoint is a plain model folder and the optimizer's moments by parameter name. It holds no
pickle and nothing that belongs to one process, so any launch can resume what any other saved.
"""

import json
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.config.run import RunConfig
from tilt_hf.errors import require
from tilt_hf.migrations import lifted_moments
from tilt_hf.runs import Checkpoints
from tilt_hf.storage import write_json
from tilt_hf.training.bodies.adapters import has_adapter, restore_adapter
from tilt_hf.training.bodies.loading import quiet_transformers
from tilt_hf.training.engine.launch import on_main
from tilt_hf.training.engine.optimization import build_optimizer

_MOMENTS, _SCALER = "optimizer.safetensors", "scaler.json"
Moments = dict[str, torch.Tensor]  # by "parameter:kind"


class DistributedModel:
    """In one process or under DDP, where each process holds everything."""

    def __init__(
        self,
        model: PreTrainedModel,
        settings: RunConfig,
        device: torch.device,
        checkpoint: Path | None,
    ) -> None:
        if checkpoint is not None and has_adapter(model):
            restore_adapter(model, checkpoint)
        elif checkpoint is not None:
            with quiet_transformers():
                saved = type(model).from_pretrained(checkpoint, config=model.config)
            missing = model.load_state_dict(saved.state_dict(), strict=False).missing_keys
            require(not missing, f"{checkpoint} lacks weights: {', '.join(missing[:3])}.")
        self.model, self.settings, self.checkpoint = model.to(device), settings, checkpoint
        self.optimizer = build_optimizer(model, settings)
        self._before_sharding()

    def begin(self, accelerator: Accelerator, wrapped: torch.nn.Module) -> None:
        """Restore the checkpoint's moments, once `accelerator` has wrapped the model."""
        self.scaler, self.precision = accelerator.scaler, accelerator.mixed_precision
        if self.checkpoint is None:
            return
        self._restore(self._saved_moments(self.checkpoint), wrapped)
        if self.scaler is not None and (self.checkpoint / _SCALER).is_file():
            self.scaler.load_state_dict(json.loads((self.checkpoint / _SCALER).read_bytes()))

    def end(self) -> None:
        """Free what training held. Only a model that was gathered before is of use afterwards."""

    def gather(self) -> PreTrainedModel:
        """The model with all its weights, to score or to save. Every process must call it."""
        return self.model

    def save(
        self, checkpoints: Checkpoints, step: int, tokenizer: PreTrainedTokenizerBase, **files: Any
    ) -> None:
        """`files` are tensors or JSON values, by their file's stem. Every process must call it."""
        model, moments = self.gather(), self._moments()

        def write() -> None:
            with checkpoints.writing(step) as folder:
                model.save_pretrained(folder)
                tokenizer.save_pretrained(folder)
                save_file(moments, folder / _MOMENTS)
                if self.scaler is not None:
                    write_json(folder / _SCALER, self.scaler.state_dict())
                for stem, value in files.items():
                    if all(isinstance(item, torch.Tensor) for item in value.values()):
                        save_file(value, folder / f"{stem}.safetensors")
                    else:
                        write_json(folder / f"{stem}.json", value)

        on_main(write)

    def _before_sharding(self) -> None:
        """Called while the model still has all its weights."""

    def _moments(self) -> Moments:
        return {
            f"{name}:{kind}": value.contiguous()
            for name, parameter in self.model.named_parameters()
            for kind, value in self.optimizer.state.get(parameter, {}).items()
        }

    def _restore(self, moments: Moments, wrapped: torch.nn.Module) -> None:
        parameters = dict(self.model.named_parameters())
        for key, value in moments.items():
            name, kind = key.split(":")
            parameter = parameters[name]
            self.optimizer.state[parameter][kind] = value.to(parameter.device, copy=True)

    def _saved_moments(self, checkpoint: Path) -> Moments:
        if (checkpoint / _MOMENTS).is_file():
            return load_file(checkpoint / _MOMENTS)
        return lifted_moments(checkpoint, self.gather().named_parameters())
