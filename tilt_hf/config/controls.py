"""This module defines the controls: baselines that show how a model does without pretraining."""

from dataclasses import dataclass

from tilt_hf.user_code import UserCode

FINAL_NORM = "final_norm"  # This names the norm after the last layer, in any architecture.
READOUT = "readout"  # This names the final norm or, in an LSTM, the final projection.


@dataclass(frozen=True, kw_only=True)
class Control:
    """A baseline, such as random weights, that a pretrained model is compared with.

    Below, the body is the model without its embeddings and its output head.

    Attributes:
        name: The value that selects it in the setting `control`.
        description: What its weights are, as `tilt-hf list`, reports and model cards show it.
        needs_checkpoint: Whether it changes the pretrained weights. Otherwise it starts from
            random weights.
        frozen: Whether the body is frozen. With None, the setting `freeze_encoder` decides.
        trainable: The parts of the frozen body that still train.
        colour: Its colour in plots. With None, it takes the colour and marker of the data that
            its weights were pretrained on.
        marker: Its Matplotlib marker in plots.
        line: Its Matplotlib line style in plots.
        code: Where the control is defined, if a user registered it.
    """

    name: str
    description: str
    needs_checkpoint: bool = False
    frozen: bool | None = None
    trainable: tuple[str, ...] = ()
    colour: str | None = None
    marker: str = "o"
    line: str = "--"
    code: UserCode | None = None


CONTROLS: dict[str, Control] = {}  # Reports show the controls in this order.


def _register_built_in(control: Control) -> Control:
    CONTROLS[control.name] = control
    return control


SHUFFLED = _register_built_in(
    Control(
        name="shuffled",
        description="the pretrained weights, permuted within each gate or projection",
        needs_checkpoint=True,
        line=":",
    )
)
RANDOM = _register_built_in(
    Control(name="random", description="random weights, frozen", frozen=True, colour="#8C8C8C")
)
_register_built_in(
    Control(
        name="random_norm",
        description="random weights, frozen except for the final norm or projection",
        frozen=True,
        trainable=(READOUT,),
        colour="#595959",
        marker="s",
        line="-.",
    )
)
SCRATCH = _register_built_in(
    Control(
        name="scratch",
        description="random weights, nothing frozen",
        frozen=False,
        colour="#000000",
        marker="^",
    )
)
# These are the baselines for a frozen body and for a fine-tuned one. The setting `model` accepts
# their names in place of a checkpoint, and then builds a model of the preset's shape.
BASELINES = (RANDOM.name, SCRATCH.name)
