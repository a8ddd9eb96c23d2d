"""This module supports DeepSpeed ZeRO, which shards the optimizer or the model across processes."""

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
from tilt_hf.training.engine.optimization import table_settings

_LONGEST_QUIET_BUILD = 120  # A build on another node may write nothing for this many seconds.
_MOMENT_NAMES = ("exp_avg", "exp_avg_sq")
# This many values are sent at once. DeepSpeed's default takes 2 GB for any model.
_BUCKET_SIZE = 10**7


def check_deepspeed(settings: RunConfig, adapter: ModelAdapter) -> None:
    """Raise an error if the DeepSpeed config would hang or would override the run's settings."""
    import_extra("deepspeed", "deepspeed", "Training under DeepSpeed")
    _require_no_stale_build()
    require(
        settings.optimizer != "muon",
        "optimizer muon does not work under DeepSpeed, because Muon needs whole weight "
        "matrices and ZeRO shards them. Launch with DDP instead, or set optimizer to adamw.",
    )
    require(
        table_settings(settings) is None,
        "tie_embeddings and embedding_epsilon do not work under DeepSpeed, which shards the "
        "embeddings, and embedding_init mixture turns tie_embeddings on. Launch with DDP "
        "instead, or set tie_embeddings to false and embedding_epsilon to 0.",
    )
    require(
        not getattr(settings, "lora", None),
        "tilt_hf does not support LoRA under DeepSpeed. Launch with DDP instead, or run "
        "without the setting lora.",
    )
    plugin = DeepSpeedPlugin()
    for section in ("optimizer", "scheduler"):
        require(
            section not in plugin.deepspeed_config,
            f"The DeepSpeed config has the section {section!r}, but tilt_hf builds the "
            f"{section} from the run's settings. Remove that section from the config.",
        )
    require(
        plugin.zero_stage in (1, 2, 3),
        f"The DeepSpeed config asks for ZeRO stage {plugin.zero_stage}, which tilt_hf does not "
        "support. Use stage 1, 2 or 3, or launch without DeepSpeed.",
    )
    require(
        not plugin.hf_ds_config.is_offload(),
        "tilt_hf does not support DeepSpeed offloading, which replaces the optimizer with one "
        "whose state its checkpoints cannot save. Set offload_optimizer_device and "
        "offload_param_device to none in the accelerate config.",
    )
    require(
        plugin.zero_stage < 3 or (adapter.can_shard and not settings.torch_compile),
        "DeepSpeed ZeRO-3 gathers the weights one module at a time, which does not work with "
        "torch_compile or with ELMo. Use ZeRO-2 instead.",
    )


def _require_no_stale_build() -> None:
    """Raise an error if a killed build of DeepSpeed's C++ extension has left its lock file.

    torch would wait for that lock for ever. A build on another node may still hold the lock, so it
    counts as stale only if no compiler runs on this node and its folder has not changed for a
    while.
    """
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root()
    for lock in Path(root).glob("**/deepspeed*/lock"):
        add_note(
            f"Waiting for the lock file {lock}. Another process may be building DeepSpeed's "
            "C++ extension, or a killed build may have left the file."
        )
        while lock.exists():
            with suppress(FileNotFoundError):
                changed = max(path.stat().st_mtime for path in lock.parent.iterdir())
                builders = (p.info for p in psutil.process_iter(["name", "cwd"]))
                require(
                    {"name": "ninja", "cwd": str(lock.parent)} in builders
                    or time.time() - changed < _LONGEST_QUIET_BUILD,
                    f"The lock file {lock} was left by a build of DeepSpeed's C++ extension "
                    "that was killed, and torch would wait for it for ever. Delete that file, "
                    "and run the command again.",
                )
            time.sleep(1)


def configure_deepspeed(plugin: DeepSpeedPlugin, settings: RunConfig, precision: str) -> None:
    """Write the run's batch size, gradient clipping and precision into the DeepSpeed config.

    They override the config's own values, so that the choice of config does not change the result.
    """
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
    # Otherwise `transformers` would shard each model as it builds it.
    unset_hf_deepspeed_config()


class ShardedModel(DistributedModel):
    """This class holds a model and its optimizer for training under DeepSpeed ZeRO.

    For scoring and saving, it keeps an unsharded fp32 copy of the model, which it updates from the
    shards when needed.
    """

    _engine: Any

    def __init__(self, *arguments: Any) -> None:
        # Otherwise `from_pretrained` would shard the model that it loads.
        unset_hf_deepspeed_config()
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
            # ZeRO-1 and ZeRO-2 look for moments only once, after the first parameter group's step.
            # They would miss those of the other groups, so all moments are created here.
            self._restore({}, wrapped)
        # Restore the fp32 weights, which half precision has rounded.
        for name, parameter in self._trainable().items():
            _scatter(parameter, weights[name])

    def end(self) -> None:
        """Destroy the DeepSpeed engine, whose hooks would otherwise keep its shards in memory."""
        self._engine.destroy()

    def gather(self) -> PreTrainedModel:
        from deepspeed.utils import safe_get_full_fp32_param

        full = dict(self._full.named_parameters())
        for name, parameter in self._trainable().items():
            full[name].data.copy_(safe_get_full_fp32_param(parameter).view_as(full[name]))
        for name, buffer in saved_buffers(self._full).items():
            # Copy a buffer only if it has changed, and not if half precision has merely rounded it.
            current = self.model.get_buffer(name)
            if not torch.equal(buffer.to(current), current):
                buffer.copy_(current)
        return self._full

    def _trainable(self) -> Json:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def _moments(self) -> Moments:
        from deepspeed.utils import safe_get_full_optimizer_state

        step = next(iter(self.optimizer.state.values()))["step"]
        moments = {}
        for name, parameter in self._trainable().items():
            moments[f"{name}:step"] = step.clone()
            for moment_name in _MOMENT_NAMES:
                whole = safe_get_full_optimizer_state(parameter, moment_name)
                moments[f"{name}:{moment_name}"] = whole.to("cpu", copy=True)
        return moments

    def _restore(self, moments: Moments, wrapped: Any) -> None:
        """Load the optimizer's moments from a checkpoint into DeepSpeed's shards.

        DeepSpeed can set a moment only after a step, but it can scatter weights at any time. So
        each moment is scattered as if it were the weights, and then copied out of the shard.
        `begin` restores the real weights afterwards.
        """
        zero = wrapped.optimizer
        full = dict(self._full.named_parameters())
        is_stage_3 = wrapped.zero_optimization_stage() == 3
        shards = (
            zero.fp32_partitioned_groups_flat
            if is_stage_3
            else zero.single_partition_of_fp32_groups
        )
        steps = (value for key, value in moments.items() if key.endswith(":step"))
        step = max(steps, default=torch.zeros(()))
        for moment_name in _MOMENT_NAMES:
            for name, parameter in self._trainable().items():
                moment = moments.get(f"{name}:{moment_name}", torch.zeros_like(full[name]))
                _scatter(parameter, moment.to(full[name].device))
            for shard in shards:
                self.optimizer.state[shard][moment_name] = shard.detach().clone()
                self.optimizer.state[shard]["step"] = step.to(shard.device, copy=True)


def _scatter(parameter: Any, whole: torch.Tensor) -> None:
    """Copy this process's part of the full tensor `whole` into a parameter's fp32 shard."""
    from deepspeed import utils

    if not hasattr(parameter, "ds_id"):
        utils.safe_set_full_fp32_param(parameter, whole)
        return
    # Under ZeRO-3, `safe_set_full_fp32_param` fails unless the number of processes divides the
    # size.
    shard = torch.zeros_like(utils.safe_get_local_fp32_param(parameter))
    local_values = whole.flatten()[len(shard) * torch.distributed.get_rank() :][: len(shard)]
    shard[: len(local_values)] = local_values
    utils.safe_set_local_fp32_param(parameter, shard)
