"""This module names the perturbations, such as shuffling, that can be applied to each sentence.

Models' losses can be compared only within one group of perturbations: `SHUFFLES`, `REVERSALS`, or
`HOPS`, which place a marker a few words after the verb.
"""

from tilt_hf.errors import require, unknown_name
from tilt_hf.user_code import is_import_path

SHUFFLES = ("shuffle", "fixed_shuffle", "local_shuffle", "even_odd", "sort")
REVERSALS = ("reverse", "partial_reverse", "reverse_control")
HOPS = ("hop", "token_hop", "hop_control")
PERTURBATIONS = (*SHUFFLES, *REVERSALS, *HOPS, "zipf_salad", "uniform_salad", "three_letter")
PERTURB_HELP = (
    f"A change to apply to every sentence: {', '.join(PERTURBATIONS)}, or your own function as "
    "FILE.py:FUNCTION."
)
WINDOW_HELP = (
    "The window of the perturbation, in words. local_shuffle shuffles within windows of this "
    "size (3 by default), and the hop perturbations place their marker this far after the verb "
    "(4 by default)."
)


def check_perturbation(kind: str | None, window: int | None) -> None:
    if kind and kind not in PERTURBATIONS and not is_import_path(kind):
        raise unknown_name("perturb", kind, PERTURBATIONS)
    require(
        window is None or kind in ("local_shuffle", *HOPS),
        f"window applies only when perturb is one of local_shuffle, {', '.join(HOPS)}. Leave "
        "window out, or choose one of those perturbations.",
    )
    require(
        (kind, window) != ("local_shuffle", 1),
        "local_shuffle with a window of 1 shuffles nothing. Give a window of at least 2.",
    )
