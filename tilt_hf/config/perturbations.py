"""The names of the perturbations. Within a family, losses compare."""

from tilt_hf.errors import require, unknown_name
from tilt_hf.user_code import is_import_path

SHUFFLES = ("shuffle", "fixed_shuffle", "local_shuffle", "even_odd", "sort")
REVERSALS = ("reverse", "partial_reverse", "reverse_control")
HOPS = ("hop", "token_hop", "hop_control")
PERTURBATIONS = (*SHUFFLES, *REVERSALS, *HOPS, "zipf_salad", "uniform_salad", "three_letter")
PERTURB_HELP = f"change each sentence: {', '.join(PERTURBATIONS)}, or FILE.py:FUNCTION"
WINDOW_HELP = "words in a window of local_shuffle (default: 3), or in a hop (default: 4)"


def check_perturbation(kind: str | None, window: int | None) -> None:
    if kind and kind not in PERTURBATIONS and not is_import_path(kind):
        raise unknown_name("perturb", kind, PERTURBATIONS)
    require(
        window is None or kind in ("local_shuffle", *HOPS),
        "window is for perturb local_shuffle, or a hop.",
    )
    require((kind, window) != ("local_shuffle", 1), "A window of 1 shuffles nothing.")
