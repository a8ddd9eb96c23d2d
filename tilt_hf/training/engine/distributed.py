"""This module saves and restores a model and its optimizer under any number of processes.

A checkpoint is an ordinary model folder, plus the optimizer's state (such as Adam's moments) by
parameter name. It contains no pickle and nothing specific to one process, so a run can resume with
another number of processes.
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
Moments = dict[str, torch.Tensor]  # Each key has the form "parameter_name:state_name".
Result = TypeVar("Result")


def run_on_main_process(work: Callable[[], Result]) -> Result:
    """Call `work` in the main process only, and give all processes its result or `TiltError`."""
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
    """This class holds a model and its optimizer for training in one process or under DDP.

    Every process has all the weights. The subclass `ShardedModel` is used under DeepSpeed.
    """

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
            require(
                not missing,
                f"The checkpoint {checkpoint} lacks weights that the model needs, such as "
                f"{', '.join(missing[:3])}. Train again in a new output_dir.",
            )
        self.model = model.to(device)
        self.settings = settings
        self.checkpoint = checkpoint
        self.optimizer = build_optimizer(model, settings, learning_rate)
        self._before_sharding()

    def begin(self, accelerator: Accelerator, wrapped: torch.nn.Module) -> None:
        """Restore the optimizer's state from the checkpoint, once the model has been wrapped."""
        self.scaler = accelerator.scaler
        self.precision = accelerator.mixed_precision
        if self.checkpoint is None:
            return
        self._restore(saved_moments(self.checkpoint, self._whole_parameters()), wrapped)
        if self.scaler is not None and (self.checkpoint / _SCALER).is_file():
            self.scaler.load_state_dict(json.loads((self.checkpoint / _SCALER).read_bytes()))

    def end(self) -> None:
        """Free the memory used for training. Call `gather` first if the model is still needed."""

    def gather(self) -> PreTrainedModel:
        """Return the model with all its weights, to score or save. Every process must call this."""
        return self.model

    def save(
        self, checkpoints: Checkpoints, step: int, tokenizer: PreTrainedTokenizerBase, **files: Any
    ) -> None:
        """Write a checkpoint of the model, tokenizer and optimizer. Every process must call this.

        Each keyword in `files` names an extra file. A dict of tensors is saved as
        `NAME.safetensors`, and any other dict as `NAME.json`.
        """
        model = self.gather()
        moments = self._moments()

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
        """Yield the unsharded parameters by name. They are gathered only when iteration starts."""
        yield from self.gather().named_parameters()

    def _before_sharding(self) -> None:
        """Do nothing. A subclass overrides this to use the model before its weights are sharded."""

    def _moments(self) -> Moments:
        """Return the optimizer's state tensors in the form in which a checkpoint stores them."""
        return {
            f"{name}:{state_name}": value.contiguous()
            for name, parameter in self.model.named_parameters()
            for state_name, value in self.optimizer.state.get(parameter, {}).items()
        }

    def _restore(self, moments: Moments, wrapped: torch.nn.Module) -> None:
        """Load the optimizer's state tensors from a checkpoint into the optimizer."""
        parameters = dict(self.model.named_parameters())
        for key, value in moments.items():
            name, state_name = key.split(":")
            parameter = parameters[name]
            self.optimizer.state[parameter][state_name] = value.to(parameter.device, copy=True)
