"""The built-in studies: planned at every preset, and run shrunk to a few steps."""

import re

import pytest

from tests.helpers import MICRO_SHAPE, ROOT
from tests.stock_models import save_stock_model
from tilt_hf import Study
from tilt_hf.config.presets import PRESETS
from tilt_hf.study.builtin import BUILT_IN
from tilt_hf.study.file.parse import read_study


def design(name, preset):
    return read_study(name, {"preset": preset}, False)


def test_every_claim_of_both_papers_is_in_a_study():
    names = [claim.name for name in BUILT_IN for claim in design(name, "paper").claims]
    expected = [*(f"T{n}" for n in range(1, 11)), *(f"N{n}" for n in range(1, 10))]
    assert sorted(name for name in names if re.fullmatch(r"[TN]\d+", name)) == sorted(expected)


@pytest.fixture(scope="module")
def stand_ins(corpus, treebank, tmp_path_factory):
    """Return a function that maps each dataset and model of a design to a small local one."""
    root = tmp_path_factory.mktemp("models")
    models = {kind: save_stock_model(kind, root / kind) for kind in ("bert", "gpt_neox")}
    letters = str.maketrans("0123456789<>", "abcdefghijkl")
    (root / "text.txt").write_text((corpus / "train.txt").read_text().translate(letters))
    patterns = {
        "pythia": models["gpt_neox"],
        "bert": models["bert"],
        "^(wikipedia_|snli|amazon|roc_)": root / "text.txt",
        "^ptb$|python_docs": corpus,
        "ud_en_ewt": treebank,
    }

    def replacements(study_design):
        pairs = (
            (name, p) for name in study_design.replaceable for p in patterns if re.search(p, name)
        )
        return {name: patterns[pattern] for name, pattern in pairs}

    return replacements


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("name", BUILT_IN)
def test_each_is_planned_at_each_preset(name, preset, stand_ins, tmp_path):
    study = Study(name, tmp_path, preset=preset, seeds=1, data=stand_ins(design(name, preset)))
    assert study.status()["left"] == len(study.runs()) > 3
    assert set(study.verdicts().values()) <= {"not run"}


# These options cut each study down to a few dozen runs, and keep its other targets and encoders.
SHRUNK = {
    "tilt": {"only": ["nesting_dependency", "spanish"], "controls": ["shuffled", "random"]},
    "gains": {"preset": "tiny", "only": ["japanese", "lstm"]},
    "nilm": {"only": ["bert", "elmo", "median", "parity_hard"], "train_size": [10, 20]},
    "nilm_sizes": {"train_size": 10, "only": ["pretrained", "tiny", "mini", "median"]},
    "nilm_corpora": {"train_size": 10, "only": ["bert", "median"]},
    "impossible": {"only": ["english", "fresh_shuffle", "reverse"]},
    "easy_transfer": {"only": ["english", "even_odd"]},
    "word_order": {"only": ["000000", "001011"], "targets": {"source": {"num_examples": 10}}},
    "architectures": {
        "only": ["mqar", "parity_check", "dyck", "LinearAttention"],
        "encoder": f"{ROOT}/examples/layer.py:LinearAttention",
        "trust_code": True,
        "targets": {
            name: {"num_examples": 20, "sweep": {"pretrain.learning_rate": [1e-3, 1e-2]}}
            for name in design("architectures", "tiny").targets.keys() - {"real text"}
        },
    },
    "generalisation": {"only": ["dyck", "lstm"]},
    "crossed": {
        "train_size": 10,
        "only": [
            "nesting_dependency",
            "zipf_salad",
            "median_frozen",
            "median_tuned",
            "ptb_frozen",
            "ptb_tuned",
        ],
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "quickstart"])
def test_each_runs_to_its_report(name, stand_ins, in_process, tmp_path):
    options = {"seeds": 1, "max_steps": 2, "data": stand_ins(design(name, "tiny"))}
    options |= {"pretrain": {"validation_sentences": 8, "batch_size": 4}}
    options |= {"transfer": {"batch_size": 4, "learning_rate": 1e-3}}
    if name in ("tilt", "crossed"):
        options["pretrain"] |= MICRO_SHAPE
    study = Study(name, tmp_path, **options | SHRUNK[name])
    assert study.run(workers=1) == {"done": len(study.runs()), "running": 0, "failed": 0, "left": 0}
    assert list(study.report().parent.glob("figures/*.pdf"))
    assert set(study.verdicts().values()) <= {"inconclusive", "not run"}  # one seed decides nothing
