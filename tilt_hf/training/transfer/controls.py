"""The encoder that a transfer starts from: a pretrained one, or one of its controls."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilt_hf.data.files.splits import label
from tilt_hf.data.tokenizing.elmo import elmo_tokenizer
from tilt_hf.errors import require
from tilt_hf.hub.pull import locate
from tilt_hf.models import ElmoConfig, TiltConfig
from tilt_hf.runs.folder import RunFolder
from tilt_hf.settings.transferring import MASKED_TASKS, UNTRAINED, TransferSettings
from tilt_hf.tasks.task import Body, Task
from tilt_hf.training.bodies import stock
from tilt_hf.training.bodies.freezing import FrozenEncoderCallback
from tilt_hf.training.bodies.identity import body_digest, body_of, build_config
from tilt_hf.training.bodies.loading import load_checkpoint, load_tokenizer, read_config
from tilt_hf.training.bodies.parts import final_norm
from tilt_hf.training.bodies.transplanting import require_fit

_WEIGHTS = {None: "pretrained", "shuffled": "shuffled"}  # every other control is random


@dataclass(frozen=True)
class Start:
    """`origin` is what `transplant` takes, and `weights` what it does with it."""

    name: str  # fit to publish: no local folder is in it
    origin: Any
    body: Body
    weights: str
    identity: dict[str, Any] | None = None  # None if no pretrained weight is used
    pretraining: dict[str, Any] | None = None  # the results of the run that made those weights


def starting_point(settings: TransferSettings, task: type[Task]) -> Start:
    weights = _WEIGHTS.get(settings.control, "random")
    if settings.model in UNTRAINED:
        usual = "mlm" if settings.task in MASKED_TASKS else "clm"
        masked = (settings.objective or usual) == "mlm"
        config = build_config(**settings.shape(), bidirectional=masked)
        return Start(settings.model, config, Body(config, masked), weights)
    if settings.model == "elmo" and weights == "random" and not Path("elmo").exists():
        config = stock.reshaped(ElmoConfig(), settings.shape())
        require_fit(config, settings.task)
        return Start("elmo", config, Body(config, True, elmo_tokenizer()), weights)

    folder = locate(
        settings.model, settings.revision, settings.hub_token, weights=weights != "random"
    )
    name = label(folder) if Path(settings.model).expanduser().is_dir() else settings.model
    config = read_config(folder)
    require_fit(config, settings.task)
    if weights == "random" and not isinstance(config, TiltConfig):
        config = stock.reshaped(config, settings.shape())
    own = body_of(config)
    own["objective"] = "mlm" if own["bidirectional"] else "clm"
    for key, value in (settings.shape() | {"objective": settings.objective}).items():
        require(
            value in (None, own.get(key)),
            f"{key} is {value}, but {settings.model} has {own.get(key)}. A checkpoint brings "
            f"its own shape, so leave {key} unset.",
        )
    tokenizer = load_tokenizer(folder) if task.reads_with_own_tokenizer else None
    body = Body(config, own["bidirectional"], tokenizer)
    if weights == "random":
        return Start(name, config, body, weights)
    origin = load_checkpoint(folder, bare=True)
    digest = body_digest(origin)
    pretraining = _pretraining(RunFolder(folder), digest)
    return Start(name, origin, body, weights, {"name": name, "sha256": digest}, pretraining)


def freezer_for(
    settings: TransferSettings, model: Any
) -> tuple[FrozenEncoderCallback | None, list[str]]:
    """What freezes this arm, and what to note about it."""
    if not settings.freeze_encoder:
        return None, []
    if settings.control != "random_norm":
        return FrozenEncoderCallback(settings.trainable), []
    if not (norm := final_norm(model)):
        note = "This body has no final norm, so random_norm is the same run as random."
        return FrozenEncoderCallback(settings.trainable), [note]
    return FrozenEncoderCallback([*settings.trainable, f".{norm}"]), []


def _pretraining(run: RunFolder, digest: str) -> dict[str, Any] | None:
    """The results of the pretraining that made exactly this body, if they came with it."""
    results = run.result().results if run.is_finished else {}
    made = results.get("pretraining") or results  # a frozen transfer hands its body on
    return made if made.get("encoder_sha256") == digest else None
