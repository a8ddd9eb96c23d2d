"""Each script in examples/, run as its first lines say, but shrunk."""

import math
import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, run
from tests.text_tools import save_decoder, texts
from tilt_hf import Study
from tilt_hf.config.presets import PRESETS, SOURCE_RECIPES
from tilt_hf.data.batches import causal_batch
from tilt_hf.synthetic.registry import get_language

pytestmark = pytest.mark.slow


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def start(name, *arguments):
        """Its names and its output."""
        path = ROOT / "examples" / f"{name}.py"
        monkeypatch.setattr(sys, "argv", list(map(str, [path, *arguments])))
        return runpy.run_path(str(path), run_name="__main__"), capsys.readouterr().out

    return start


def test_a_language_gets_its_report(corpus, tmp_path):
    run(
        sys.executable,
        ROOT / "examples/own_language.py",
        f"--data={corpus}",
        "--max_steps=2",
        cwd=tmp_path,
    )
    assert Study.open(tmp_path / "runs/agreement").verdicts()["structure"] != "not run"
    assert "its own weights shuffled" in (tmp_path / "runs/agreement/report/index.html").read_text()


@pytest.mark.parametrize("kind", [None, "gpt_neox"])
def test_the_warm_start_trains_and_resumes(kind, example, brief_lessons, monkeypatch):
    arguments = ["text.txt", *([save_decoder(kind, Path(kind), 256)] if kind else [])]
    monkeypatch.setitem(SOURCE_RECIPES["copying"], "max_steps", 16)
    Path("text.txt").write_text("\n".join(texts(300)), "utf-8")
    names, _ = example("warm_start", *arguments)
    [scored] = (entry for entry in names["trainer"].state.log_history if "eval_loss" in entry)
    assert scored["eval_loss"] < math.log(len(names["tokenizer"]))
    assert "copy_gain" in scored
    again = example("warm_start", *arguments)[0]["trainer"]
    assert again.state.log_history[-1]["eval_loss"] == pytest.approx(scored["eval_loss"], rel=1e-4)


def test_the_stock_trainer_sees_the_tokens_of_pretraining(example):
    names, out = example("stock_trainer", 3)
    batch = next(iter(names["trainer"].get_eval_dataloader()))
    sentences = get_language(names["name"], vocab_size=100).sentences("validation", 0, 8)
    expected = causal_batch(sentences.ids)
    assert batch["input_ids"].cpu().equal(expected["input_ids"])
    assert batch["labels"][:, 1:].cpu().equal(expected["labels"][:, 1:])
    assert out.splitlines()[-1].startswith("<1 <2")


def test_the_frozen_transfer_scores_both_arms(example, corpus, monkeypatch):
    monkeypatch.setitem(PRESETS["tiny"]["pretrain"], "max_steps", 20)
    Path("text.txt").write_text((corpus / "train.txt").read_text().replace("<1 ", "<unk> "))
    names, out = example("frozen_transfer", "text.txt")
    assert len(set(re.findall(r"(?:pretrained|shuffled): perplexity ([\d.]+)", out))) == 2
    assert not any(p.requires_grad for p in names["trainer"].model.tilt.encoder.parameters())


def test_a_studys_results_become_a_table_and_a_figure(example):
    names, out = example("study_results", ROOT / "results/structure/gains")
    assert names["means"].loc["markov_topics", "ptb"] < names["means"].loc["random", "ptb"]
    assert "markov_topics" in out
    assert Path("perplexities.png").stat().st_size > 10_000
