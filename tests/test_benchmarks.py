"""The benchmarks run, shrunk, and compare like with like. No time is asserted."""

import importlib

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import __main__, attention, decoders, loss, measure, pretraining, release
from tests.stock_models import save_stock_model
from tests.text_tools import save_decoder
from tilt_hf import TiltConfig
from tilt_hf.config.presets import PRESETS
from tilt_hf.data.files.layout import files_by_split
from tilt_hf.data.files.named import NamedData

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2}
# By suite: the constants that shrink it, and the fewest rows that it gives.
SHRUNK = {
    "pretraining": ({"LANGUAGES": ["zipf"], "_SQUARE": {"cpu": 64}}, 7),
    "decoders": ({"SHAPES": {"Llama": (decoders.LLAMA | SMALL, 2, 0.5)}, "BATCH": (2, 8)}, 2),
    "attention": ({"COMPILED": [False]}, 1),
    "compiling": ({"PRESETS": {"tiny": (50, "fp32")}}, 1),
    "kernels": ({"TOKENS": 256, "prefers_onednn": lambda: True}, 4),
    "muon": ({"LLAMA": decoders.LLAMA | SMALL, "BATCH": (2, 8)}, 2),
    "padding": ({"STEPS": 20}, 4),
    "release": ({"COMMIT": "HEAD", "SETTINGS": release.SETTINGS | {"max_steps": 1}}, 2),
    "prompts": ({"ROWS": 6, "CLASSES": 2, "SHOTS": 1}, 1),
    "recall": ({"TASK": {"vocab_size": 20, "lengths": 16}, "MOST_STEPS": 2, "EVAL_STEPS": 2}, 1),
    "recipe": ({"STEPS": 2}, 1),
    "loss": ({"TOKENS": 16, "WORDS": 50}, 1),
    "transfer": ({"BATCH": 4}, 1),
    "generation": ({"LANGUAGES": ["zipf_flat_dependency"]}, 3),
    "decoding": ({"SHAPE": SMALL, "NEW_TOKENS": [3]}, 4),
    "commands": ({"COMMANDS": ["list"]}, 1),
    "growth": ({"SENTENCES": 1000, "WORDS": 100, "STEPS": 2}, 6),
    "reading": ({"ROWS": 100, "CHARACTERS": 30_000, "VOCABULARY": 300, "STREAMED": 100}, 19),
    "parsing": ({"STEPS": 2}, 2),
    "curve": ({"SIZES": [10]}, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("suite", __main__.SUITES)
def test_each_suite_runs_to_its_rows(suite, corpus, treebank, tmp_path, monkeypatch, capsys):
    module, (constants, rows) = importlib.import_module(f"benchmarks.{suite}"), SHRUNK[suite]
    if suite == "release" and not (release.ROOT / ".git").exists():
        pytest.skip("an earlier commit needs a git clone")
    if suite == "prompts":
        pytest.importorskip("lm_eval")
    stand_ins = {
        "rates_apart": lambda rounds, **builds: {
            name: (measure.rates(rounds, work=build())["work"], 1) for name, build in builds.items()
        },
        "alone": lambda build, *arguments, rounds=1: measure._alone(build, arguments, rounds),
        "in_new_process": lambda function, *arguments: function(*arguments),
        "MODEL": str(save_stock_model("bert", tmp_path / "bert")),
    }
    if suite == "prompts":
        stand_ins["MODEL"] = str(save_decoder("llama", tmp_path / "llama"))
    for name, value in (constants | stand_ins).items():
        monkeypatch.setattr(module, name, value, raising=name in constants)
    monkeypatch.setitem(PRESETS["paper"]["training"], "batch_size", 2)
    monkeypatch.setenv("TILT_HF_CACHE", str(tmp_path))
    folders = {"ptb": corpus, "ud_en_ewt": treebank}
    files = {name: files_by_split(path, [*path.iterdir()]) for name, path in folders.items()}
    monkeypatch.setattr(NamedData, "files", lambda data: files[data.name])
    monkeypatch.setattr("sys.argv", ["", suite, "--rounds=1", "--share=0.05"])
    with torch.compiler.set_stance("force_eager"):  # test_compiling.py compiles
        __main__.main()
    table = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line[:1] == "|"]
    assert len(table) >= 2 + rows
    for _, _, ours, theirs, _, ratio, _ in table[2:]:
        figures = [float(cell.replace(",", "")) for cell in (ours, theirs)]
        assert float(ratio) == pytest.approx(figures[0] / figures[1], rel=0.02)


@pytest.mark.slow
def test_each_attention_kernel_is_compiled_afresh():
    attend = torch.compile(lambda x: scaled_dot_product_attention(x, x, x), backend="aot_eager")

    def is_fused(backend):
        work = attention.under(backend, lambda _: attend(torch.ones(1, 1, 4, 8)))
        work(0)
        with torch.profiler.profile() as profile:
            work(1)
        return any("flash" in event.name for event in profile.events())

    assert [is_fused("MATH"), is_fused("FLASH_ATTENTION")] == [False, True]


def test_a_target_is_judged_in_its_own_direction():
    def verdict(*arguments):
        return measure.Ratio("work", "rival", 2, 1, "unit", *arguments).cells()[-1]

    assert [verdict(1.5), verdict(3)] == ["≥ 1.5: met", "≥ 3: MISSED"]
    assert [verdict(1.5, True), verdict(3, True)] == ["≤ 1.5: MISSED", "≤ 3: met"]


@pytest.mark.parametrize("kind", pretraining.MODELS)
def test_each_stock_model_has_our_size(kind):
    shape, *builders = pretraining.MODELS[kind]
    with torch.device("meta"):
        ours, theirs = (build(TiltConfig(**shape)).parameters() for build in builders)
    assert sum(map(torch.numel, theirs)) == pytest.approx(sum(map(torch.numel, ours)), rel=0.015)


def test_each_rival_loss_is_the_same_loss():
    torch.manual_seed(0)
    inputs = torch.randn(9, 4), torch.randn(7, 4), torch.randn(7), torch.randint(7, (9,))
    for rival in loss.rivals("cpu").values():
        torch.testing.assert_close(rival(*inputs), loss.summed_loss(*inputs))
