"""The encoder that a transfer starts from: a pretrained one, or one of its controls."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilt_hf.data.splits import label
from tilt_hf.errors import require
from tilt_hf.hub.pull import locate
from tilt_hf.models import TiltConfig, TiltPreTrainedModel
from tilt_hf.runs.folder import RunFolder
from tilt_hf.settings.transferring import UNTRAINED, TransferSettings
from tilt_hf.training.encoders import build_config, load_checkpoint, tensor_digest

_WEIGHTS = {None: "pretrained", "shuffled": "shuffled"}  # every other control is random


@dataclass(frozen=True)
class Start:
    """`origin` is what `transplant` takes, and `weights` what it does with it."""

    name: str  # fit to publish: no local folder is in it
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
    name, identity, pretraining = settings.model, None, None
    origin: TiltPreTrainedModel | TiltConfig
    if settings.model in UNTRAINED:
        if settings.objective is not None:
            bidirectional = settings.objective == "mlm"
        origin = config = build_config(**settings.shape(), bidirectional=bidirectional)
    else:
        folder = locate(settings.model, settings.revision, settings.hub_token)
        if Path(settings.model).expanduser().is_dir():
            name = label(folder)
        origin = load_checkpoint(folder)
        config = origin.config
        own = config.to_dict() | {"objective": "mlm" if config.bidirectional else "clm"}
        for key, value in (settings.shape() | {"objective": settings.objective}).items():
            require(
                value in (None, own[key]),
                f"{key} is {value}, but {settings.model} has {own[key]}. A checkpoint brings "
                f"its own shape, so leave {key} unset.",
            )
        if weights != "random":
            identity = {
                "name": name,
                "sha256": tensor_digest(origin.base_model.encoder.state_dict()),
            }
            pretraining = _pretraining(RunFolder(folder), identity["sha256"])

    trainable, notes = settings.trainable, []
    if settings.control == "random_norm":
        if config.encoder == "transformer":
            trainable = (*trainable, "final_norm")
        else:
            notes.append("An LSTM has no final norm, so random_norm is the same run as random.")
    return Start(name, origin, config, weights, trainable, identity, pretraining, notes)


def _pretraining(run: RunFolder, digest: str) -> dict[str, Any] | None:
    """The results of the pretraining that made exactly this body, if they came with it."""
    results = run.result().results if run.is_finished else {}
    made = results.get("pretraining") or results  # a frozen transfer hands its body on
    return made if made.get("encoder_sha256") == digest else None
