"""This module holds the scores of the two papers that tilt_hf reproduces.

They are by Ri & Tsuruoka and by Madasu & Srivastava. A report shows a published score beside an
experimental condition that repeats the same experiment. The two are matched by the runs' settings,
and never by the condition's name.
"""

from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.plan import Arm

# Ri & Tsuruoka's perplexities on the Penn Treebank: the mean and standard deviation of nine runs.
_PERPLEXITIES = {
    "zipf_flat_parenthesis": {"lstm": (232.9, 30.0), "transformer": (191.9, 11.8)},
    "zipf_nesting_parenthesis": {"lstm": (203.8, 7.7), "transformer": (212.4, 8.8)},
    "zipf_flat_dependency": {"lstm": (187.2, 10.7), "transformer": (175.7, 4.3)},
    "zipf_nesting_dependency": {"lstm": (175.7, 4.3), "transformer": (160.6, 1.6)},
}
_PTB_WORDS = 10_000
# A language counts as Ri & Tsuruoka's only if it was generated with these settings.
_PAPER_LANGUAGE_SETTINGS = {
    **{"lengths": "wikipedia", "zipf_exponent": 1, "open_probability": 0.4},
    **{"max_depth": None, "pack_length": None},
}

# Madasu & Srivastava's Tables 2 and 3: the six-task average in percent, for base-sized models.
# Several of their columns are copies of one another.
_SIX_TASKS = {"palindrome", "anagram", "isogram", "tautonym", "mean", "median"}
_SIZES = (10, 20, 40, 80, 160, 320, 640, 1280, 2560, 5120, 6000, 7000, 8000, 9000, 10000)
_AVERAGES = {
    ("bert", "snli"): "37 37 37 38 38 40 44 60 76 82 83 88 89 90 91",
    ("bert", "snli sort"): "39 37 38 40 40 49 60 71 84 87 87 89 89 90 88",
    ("bert", "snli shuffle"): "38 37 36 40 37 41 47 63 75 82 83 88 88 89 89",
    ("bert", "amazon_reviews"): "36 36 37 37 37 38 43 55 75 83 85 89 90 91 91",
    ("bert", "amazon_reviews sort"): "36 38 36 38 40 41 52 69 79 89 90 91 92 92 92",
    ("bert", "amazon_reviews shuffle"): "36 38 36 38 40 41 52 69 79 89 90 91 92 92 92",
    ("bert", "roc_stories"): "36 38 36 38 40 41 52 69 79 89 90 91 92 92 92",
    ("bert", "bert-base-multilingual-uncased"): "38 37 42 55 56 64 75 80 81 94 94 94 94 94 94",
    ("bert", "bert-base-chinese"): "38 37 42 55 56 64 75 80 81 94 94 94 94 94 94",
    ("roberta", "codebert-base"): "37 38 37 47 37 61 69 92 89 97 96 97 97 97 97",
    ("bert", "amazon_reviews zipf_salad"): "38 37 42 55 56 64 75 80 81 94 94 94 94 94 94",
    ("bert", "amazon_reviews uniform_salad"): "36 37 36 36 37 39 42 52 59 71 73 78 81 84 85",
    ("bert", "amazon_reviews three_letter"): "36 37 37 36 37 37 39 41 48 58 60 62 63 64 64",
    ("bert", "scratch"): "37 37 37 38 39 41 44 50 50 58 59 64 59 59 64",
    ("deberta", "snli"): "36 37 37 38 37 39 44 54 70 79 79 84 85 86 87",
    ("deberta", "snli sort"): "36 36 36 37 38 39 44 51 70 78 82 86 87 87 87",
    ("deberta", "snli shuffle"): "37 36 36 39 37 39 45 54 69 80 80 87 87 88 89",
    ("deberta", "amazon_reviews"): "36 36 36 37 36 37 42 50 65 79 81 85 86 86 86",
    ("deberta", "amazon_reviews sort"): "35 35 36 37 38 42 52 72 81 87 88 89 89 91 91",
    ("deberta", "amazon_reviews shuffle"): "36 35 35 36 37 39 46 58 72 83 84 87 88 90 90",
    ("deberta", "roc_stories"): "37 37 37 37 37 41 48 52 65 83 82 84 85 85 85",
    ("deberta-v2", "mdeberta-v3-base"): "36 39 38 38 40 58 71 80 90 93 91 93 93 93 93",
    ("deberta", "amazon_reviews zipf_salad"): "37 36 37 37 38 40 47 61 75 83 84 84 87 88 87",
    ("deberta", "amazon_reviews uniform_salad"): "36 37 36 36 37 39 42 52 59 71 73 78 81 84 85",
    ("deberta", "amazon_reviews three_letter"): "36 37 37 36 37 37 39 41 48 58 60 62 63 64 64",
    ("deberta", "scratch"): "37 37 37 37 38 38 47 60 72 73 74 74 76 77 78",
}


def published_score(scores: Scores, arm: Arm) -> tuple[float, float | None] | None:
    """Return the test score and standard deviation that a paper gives for the same experiment.

    The papers are Ri & Tsuruoka's and Madasu & Srivastava's. Return None if neither ran the
    experimental condition `arm`. The standard deviation is None if the paper gives none.
    """
    runs = scores.results(arm)
    if not runs or scores.plan.split != "test" or arm.step:
        return None
    run = runs[0]
    body = run["body"]["encoder"]
    control = run["settings"]["control"]
    source = (run["pretraining"] or {}).get("source", {})
    is_changed = any(
        source.get(key, paper_value) != paper_value
        for key, paper_value in _PAPER_LANGUAGE_SETTINGS.items()
    )
    if is_changed or any(run["settings"].get(key) for key in ("trainable", "parts", "layers")):
        return None
    origin = control or source.get("name") or run["model"]["name"].rpartition("/")[2]
    origin += f" {source['perturb']}" if "perturb" in source else ""
    if run["data"]["name"] == "ptb" and run["settings"]["freeze_encoder"]:
        has_full_vocabulary = run["metrics"].get("vocabulary_size") == _PTB_WORDS
        return _PERPLEXITIES.get(origin, {}).get(body) if has_full_vocabulary else None
    is_average = {member["data"]["name"] for member in runs} == _SIX_TASKS
    if (
        is_average
        and (body, origin) in _AVERAGES
        and arm.size in _SIZES
        and not run["settings"]["freeze_encoder"]
    ):
        return int(_AVERAGES[body, origin].split()[_SIZES.index(arm.size)]) / 100, None
    return None
