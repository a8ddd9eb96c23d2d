"""DeepSpeed's ZeRO, under which each process holds a shard of the moments, or of everything."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from torch.utils import cpp_extension
from transformers import PreTrainedModel
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from tilt_hf.adapters import ModelAdapter
from tilt_hf.config.run import RunConfig
from tilt_hf.errors import add_note, import_extra, require
from tilt_hf.storage import Json
from tilt_hf.training.bodies.weights import copy_of, saved_buffers
from tilt_hf.training.engine.distributed import DistributedModel, Moments
from tilt_hf.training.engine.hardware import process_count

_LONGEST_QUIET_BUILD = 120  # seconds in which a build on another node writes nothing
_MOMENT_NAMES = ("exp_avg", "exp_avg_sq")
_BUCKET_SIZE = 10**7  # numbers sent at once. DeepSpeed's own default takes 2 GB, for any model


def check_deepspeed(settings: RunConfig, adapter: ModelAdapter) -> None:
    """Refuse what would hang, or would quietly train with another recipe than the run's."""
    import_extra("deepspeed", "deepspeed", "A DeepSpeed profile")
    _require_no_stale_build()
    require(
        settings.optimizer != "muon",
        "Muon needs each matrix whole, and ZeRO flattens and shards them. Use DDP, or AdamW.",
    )
    require(not getattr(settings, "lora", None), "LoRA does not run under DeepSpeed here. Use DDP.")
    plugin = DeepSpeedPlugin()
    for section in ("optimizer", "scheduler"):
        require(
            section not in plugin.deepspeed_config,
            f"The run's settings decide the {section}. Take it out of the DeepSpeed config.",
        )
    require(plugin.zero_stage in (1, 2, 3), "Use ZeRO stage 1, 2 or 3, or no DeepSpeed.")
    require(
        not plugin.hf_ds_config.is_offload(),
        "Offloading swaps in another optimizer, whose state no checkpoint of ours could hold. "
        "Set offload_optimizer_device and offload_param_device to none.",
    )
    require(
        plugin.zero_stage < 3 or (adapter.can_shard and not settings.torch_compile),
        "ZeRO-3 gathers weights module by module, which neither torch_compile nor ELMo allows. "
        "Use ZeRO-2.",
    )


def _require_no_stale_build() -> None:
    """Name the lock that a job leaves if it is killed while torch builds DeepSpeed's extension.

    torch would wait for that lock for ever. A build on another node may still hold it, so it
    counts as stale only once no compiler runs here and its folder has been quiet for a while.
    """
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root()
    for lock in Path(root).glob("**/deepspeed*/lock"):
        add_note(f"Waiting for {lock}, which a build of DeepSpeed's extension holds or has left.")
        while lock.exists():
            with suppress(FileNotFoundError):
                changed = max(path.stat().st_mtime for path in lock.parent.iterdir())
                builders = (p.info for p in psutil.process_iter(["name", "cwd"]))
                require(
                    {"name": "ninja", "cwd": str(lock.parent)} in builders
                    or time.time() - changed < _LONGEST_QUIET_BUILD,
                    f"{lock} is left from a build that was killed, and torch would wait for it "
                    "for ever. Delete that file, and run the command again.",
                )
            time.sleep(1)


def configure_deepspeed(plugin: DeepSpeedPlugin, settings: RunConfig, precision: str) -> None:
    """The run's settings overrule the profile's, so that a profile changes no result."""
    parts = process_count() * settings.gradient_accumulation_steps
    plugin.deepspeed_config.update(
        train_batch_size=settings.batch_size,
        train_micro_batch_size_per_gpu=settings.batch_size // parts,
        gradient_accumulation_steps=settings.gradient_accumulation_steps,
        gradient_clipping=settings.max_grad_norm,
        **{kind: {"enabled": kind == precision} for kind in ("bf16", "fp16")},
    )
    for bucket in ("reduce_bucket_size", "allgather_bucket_size"):
        plugin.deepspeed_config["zero_optimization"].setdefault(bucket, _BUCKET_SIZE)
    unset_hf_deepspeed_config()  # or `transformers` would shard each model as it builds it


class ShardedModel(DistributedModel):
    """Scores and saves a plain fp32 copy of the model, filled from the shards when it is needed."""

    _engine: Any

    def __init__(self, *arguments: Any) -> None:
        unset_hf_deepspeed_config()  # or `from_pretrained` would shard its model
        super().__init__(*arguments)

    def _before_sharding(self) -> None:
        from deepspeed.utils import set_z3_leaf_modules

        self._full = copy_of(self.model)
        leaves = {type(m) for m in self.model.modules() if getattr(m, "runs_per_group", False)}
        set_z3_leaf_modules(self.model, list(leaves), raise_if_not_found=False)

    def begin(self, accelerator: Accelerator, wrapped: torch.nn.Module) -> None:
        unset_hf_deepspeed_config()
        self._engine = wrapped
        weights = {name: p.detach().clone() for name, p in self._full.named_parameters()}
        super().begin(accelerator, wrapped)
        if self.checkpoint is None:
            # ZeRO-1 and 2 look for moments once, after the first group's step, and miss the rest.
            self._restore({}, wrapped)
        for name, parameter in self._trainable().items():  # half precision has rounded them
            _scatter(parameter, weights[name])

    def end(self) -> None:
        """The engine's hooks would keep it, with its shards and moments, until the process ends."""
        self._engine.destroy()

    def gather(self) -> PreTrainedModel:
        from deepspeed.utils import safe_get_full_fp32_param

        full = dict(self._full.named_parameters())
        for name, parameter in self._trainable().items():
            full[name].data.copy_(safe_get_full_fp32_param(parameter).view_as(full[name]))
        for name, buffer in saved_buffers(self._full).items():
            current = self.model.get_buffer(name)  # which half precision may merely have rounded
            if not torch.equal(buffer.to(current), current):
                buffer.copy_(current)
        return self._full

    def _trainable(self) -> Json:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def _moments(self) -> Moments:
        from deepspeed.utils import safe_get_full_optimizer_state

        step, moments = next(iter(self.optimizer.state.values()))["step"], {}
        for name, parameter in self._trainable().items():
            moments[f"{name}:step"] = step.clone()
            for kind in _MOMENT_NAMES:
                whole = safe_get_full_optimizer_state(parameter, kind)
                moments[f"{name}:{kind}"] = whole.to("cpu", copy=True)
        return moments

    def _restore(self, moments: Moments, wrapped: Any) -> None:
        """DeepSpeed can set a moment only after a step, but it can always scatter weights.

        So each moment is scattered in the weights' place and copied. `begin` puts them back.
        """
        zero, full = wrapped.optimizer, dict(self._full.named_parameters())
        is_third = wrapped.zero_optimization_stage() == 3
        shards = (
            zero.fp32_partitioned_groups_flat if is_third else zero.single_partition_of_fp32_groups
        )
        steps = (value for key, value in moments.items() if key.endswith(":step"))
        step = max(steps, default=torch.zeros(()))
        for kind in _MOMENT_NAMES:
            for name, parameter in self._trainable().items():
                moment = moments.get(f"{name}:{kind}", torch.zeros_like(full[name]))
                _scatter(parameter, moment.to(full[name].device))
            for shard in shards:
                self.optimizer.state[shard][kind] = shard.detach().clone()
                self.optimizer.state[shard]["step"] = step.to(shard.device, copy=True)


def _scatter(parameter: Any, whole: torch.Tensor) -> None:
    """Set this process's shard of a parameter's fp32 values."""
    from deepspeed import utils

    if not hasattr(parameter, "ds_id"):
        utils.safe_set_full_fp32_param(parameter, whole)
        return
    # Under ZeRO-3 that call fails for a size that the processes do not divide.
    shard = torch.zeros_like(utils.safe_get_local_fp32_param(parameter))
    mine = whole.flatten()[len(shard) * torch.distributed.get_rank() :][: len(shard)]
    shard[: len(mine)] = mine
    utils.safe_set_local_fp32_param(parameter, shard)
