"""The encoder that a transfer starts from: a pretrained one, or one of its controls."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilt_hf.errors import require
from tilt_hf.models import TiltConfig, TiltPreTrainedModel
from tilt_hf.runs.folder import RunFolder
from tilt_hf.settings.transferring import UNTRAINED, TransferSettings
from tilt_hf.training.encoders import build_config, load_checkpoint, locate, tensor_digest

_WEIGHTS = {None: "pretrained", "shuffled": "shuffled"}  # every other control is random


@dataclass(frozen=True)
class Start:
    """`origin` is what `transplant` takes, and `weights` what it does with it."""

    origin: TiltPreTrainedModel | TiltConfig
    config: TiltConfig
    weights: str
    trainable: tuple[str, ...]
    identity: dict[str, Any] | None  # None if no pretrained weight is used
    pretraining: dict[str, Any] | None  # the results of the run that made those weights
    notes: list[str]


def starting_point(settings: TransferSettings, *, bidirectional: bool) -> Start:
    """`bidirectional` is the kind of body to build when there is no checkpoint to follow."""
    weights = _WEIGHTS.get(settings.control, "random")
    identity = pretraining = None
    origin: TiltPreTrainedModel | TiltConfig
    if settings.model in UNTRAINED:
        if settings.objective is not None:
            bidirectional = settings.objective == "mlm"
        origin = config = build_config(**settings.shape(), bidirectional=bidirectional)
    else:
        folder = locate(settings.model, settings.revision)
        origin = load_checkpoint(folder)
        config = origin.config
        own = config.to_dict() | {"objective": "mlm" if config.bidirectional else "clm"}
        for name, value in (settings.shape() | {"objective": settings.objective}).items():
            require(
                value in (None, own[name]),
                f"{name} is {value}, but {settings.model} has {own[name]}. A checkpoint brings "
                f"its own shape, so leave {name} unset.",
            )
        if weights != "random":
            local = Path(settings.model).expanduser().is_dir()
            identity = {
                "name": f"./{folder.resolve().name}" if local else settings.model,
                "sha256": tensor_digest(origin.base_model.encoder.state_dict()),
            }
            if RunFolder(folder).is_finished:
                pretraining = RunFolder(folder).result().results

    trainable, notes = settings.trainable, []
    if settings.control == "random_norm":
        if config.encoder == "transformer":
            trainable = (*trainable, "final_norm")
        else:
            notes.append("An LSTM has no final norm, so random_norm is the same run as random.")
    return Start(origin, config, weights, trainable, identity, pretraining, notes)
