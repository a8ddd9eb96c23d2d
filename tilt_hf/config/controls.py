"""The controls: transfers whose weights lack what pretraining taught."""

from dataclasses import dataclass

from tilt_hf.user_code import UserCode

FINAL_NORM = "final_norm"  # in any architecture, the norm after the last layer
READOUT = "readout"  # the last norm or, in an LSTM, the linear map after the last layer


@dataclass(frozen=True, kw_only=True)
class Control:
    """A baseline that a pretrained body is compared with.

    Attributes:
        needs_checkpoint: Whether it changes the pretrained weights. Otherwise it starts from
            random ones.
        frozen: Whether the body is frozen. With None it is frozen if the pretrained arm is.
        trainable: Parts of the frozen body that train all the same.
        colour: Its colour in plots. Without one, it takes its source's colour and marker.
        code: Where a user's own control is defined.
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


CONTROLS: dict[str, Control] = {}  # in the order that reports show them


def _built_in(control: Control) -> Control:
    CONTROLS[control.name] = control
    return control


SHUFFLED = _built_in(
    Control(
        name="shuffled",
        description="the pretrained weights, permuted within each gate or projection",
        needs_checkpoint=True,
        line=":",
    )
)
RANDOM = _built_in(
    Control(name="random", description="random weights, frozen", frozen=True, colour="#8C8C8C")
)
_built_in(
    Control(
        name="random_norm",
        description="random weights, frozen but for the readout",
        frozen=True,
        trainable=(READOUT,),
        colour="#595959",
        marker="s",
        line="-.",
    )
)
SCRATCH = _built_in(
    Control(
        name="scratch",
        description="random weights, nothing frozen",
        frozen=False,
        colour="#000000",
        marker="^",
    )
)
# The baselines of a frozen and of a tuned body. `model` takes their names, for the preset's shape.
BASELINES = (RANDOM.name, SCRATCH.name)
