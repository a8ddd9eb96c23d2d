"""A model in training and its optimizer, saved in one form under any number of processes.

A checkpoint is a plain model folder and the optimizer's moments by parameter name. It holds no
pickle and nothing that belongs to one process, so any launch can resume what any other saved.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import broadcast_object_list
from safetensors.torch import save_file
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.config.run import RunConfig
from tilt_hf.errors import TiltError, require
from tilt_hf.runs import MOMENTS, Checkpoints, saved_moments
from tilt_hf.storage import write_json
from tilt_hf.training.bodies.loading import quiet_transformers
from tilt_hf.training.bodies.lora import has_lora, restore_lora
from tilt_hf.training.bodies.user_code import save_user_code
from tilt_hf.training.engine.optimization import build_optimizer

_SCALER = "scaler.json"
Moments = dict[str, torch.Tensor]  # by "parameter:kind"
Result = TypeVar("Result")


def run_on_main_process(work: Callable[[], Result]) -> Result:
    """Run `work` in the main process alone. Every process gets its result, or its refusal."""
    state = PartialState()
    if state.num_processes == 1:
        return work()
    outcome: list[Result | TiltError] = [TiltError()]
    if state.is_main_process:
        try:
            outcome = [work()]
        except TiltError as error:
            outcome = [TiltError(str(error))]
    broadcast_object_list(outcome)
    if isinstance(outcome[0], TiltError):
        raise outcome[0]
    return outcome[0]


class DistributedModel:
    """In one process or under DDP, where each process holds everything."""

    def __init__(
        self,
        model: PreTrainedModel,
        settings: RunConfig,
        device: torch.device,
        checkpoint: Path | None,
        learning_rate: float,
    ) -> None:
        if checkpoint is not None and has_lora(model):
            restore_lora(model, checkpoint)
        elif checkpoint is not None:
            with quiet_transformers():
                saved = type(model).from_pretrained(
                    checkpoint, config=model.config, dtype=model.dtype
                )
            missing = model.load_state_dict(saved.state_dict(), strict=False).missing_keys
            require(not missing, f"{checkpoint} lacks weights: {', '.join(missing[:3])}.")
        self.model, self.settings, self.checkpoint = model.to(device), settings, checkpoint
        self.optimizer = build_optimizer(model, settings, learning_rate)
        self._before_sharding()

    def begin(self, accelerator: Accelerator, wrapped: torch.nn.Module) -> None:
        """Restore the checkpoint's moments, once `accelerator` has wrapped the model."""
        self.scaler, self.precision = accelerator.scaler, accelerator.mixed_precision
        if self.checkpoint is None:
            return
        self._restore(saved_moments(self.checkpoint, self._whole_parameters()), wrapped)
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
                save_user_code(model, folder)
                tokenizer.save_pretrained(folder)
                save_file(moments, folder / MOMENTS)
                if self.scaler is not None:
                    write_json(folder / _SCALER, self.scaler.state_dict())
                for stem, value in files.items():
                    if all(isinstance(item, torch.Tensor) for item in value.values()):
                        save_file(value, folder / f"{stem}.safetensors")
                    else:
                        write_json(folder / f"{stem}.json", value)

        run_on_main_process(write)

    def _whole_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the parameters in their full shapes. Nothing is gathered unless they are read."""
        yield from self.gather().named_parameters()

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
