import json
import re
import runpy

import pytest

from tests.helpers import MICRO, MICRO_PRETRAIN, ROOT, assert_same_weights, cli, flags, python
from tilt_hf import Study
from tilt_hf.cli.main import build_parser, main
from tilt_hf.study.quickstart import prose_sentences, run_quickstart
from tilt_hf.synthetic.registry import LANGUAGES, get_language


def test_browsing_imports_no_heavy_library():
    code = """
import json, sys
from tilt_hf.cli.main import main
main(["list"]), main(["sample", "zipf"])
print(json.dumps([name for name in ("torch", "transformers", "datasets") if name in sys.modules]))
"""
    assert python(code, cold=True) == []


@pytest.mark.parametrize("command", build_parser()[1])
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: tilt-hf {command}" in capsys.readouterr().out


def test_list(capsys):
    assert main(["list"]) == 0
    assert {*LANGUAGES, "ptb", "shuffled", "paper"} <= set(capsys.readouterr().out.split())


def test_sample(capsys):
    main(
        [
            "sample",
            "zipf_flat_dependency",
            "-n",
            "3",
            "--seed=2",
            "--split",
            "test",
            "--json",
            "--vocab-size",
            "8",
        ]
    )
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert rows == get_language("zipf_flat_dependency", seed=2, vocab_size=8).rows("test", 0, 3)


def test_the_script_the_command_and_the_function_are_one_loop(pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["", f"--output-dir={tmp_path}/script", *flags(MICRO_PRETRAIN)])
    runpy.run_path(str(ROOT / "training_scripts/pretrain.py"), run_name="__main__")
    monkeypatch.chdir(tmp_path)
    assert main(["pretrain", *flags(MICRO_PRETRAIN)]) == 0
    for folder in ("script", "runs/zipf_nesting_dependency-transformer-clm-tiny-seed0"):
        assert_same_weights(folder, pretrained().output_dir)


def test_transfer_then_evaluate_offline(pretrained, corpus, tmp_path):
    settings = MICRO | {"model": pretrained().output_dir, "data": corpus, "output_dir": tmp_path}
    assert main(["transfer", "--task", "lm", *flags(settings)]) == 0
    printed = cli("evaluate", tmp_path, env={"HF_HUB_OFFLINE": "1"}).stdout
    assert json.loads(printed) == json.loads((tmp_path / "results.json").read_text())["metrics"]


@pytest.mark.parametrize(
    ("command", "pattern"),
    [
        ("pretrian", "'pretrian'.*pretrain"),
        ("sample zipff", r"'zipff'.*zipf\b"),
        ("sample zipf --split valid", "'valid'.*validation"),
        ("sample zipf -n 0", r"-n .* 1\b.* 0\b"),
        ("pretrain --lerning-rate 1", "--lerning-rate.*--learning_rate"),
        ("pretrain --max_steps few", "--max_steps.*'few'"),
        ("pretrain --encoder gru", "'gru'.*transformer, lstm"),
        ("transfer --output_dir x", r"model\b.*required"),
        ("transfer --model random", "output_dir.*required"),
        ("evaluate .", "results.json|config.json"),
    ],
)
def test_a_mistake_ends_in_one_line_and_status_2(command, pattern, capsys):
    assert main(command.split()) == 2
    error = capsys.readouterr().err
    assert re.search(pattern, error)
    assert error.count("\n") == 1


def test_quickstart(in_process, corpus, tmp_path, capsys):
    """A short text replaces Python's documentation here. `test_installed.py` uses the real one."""
    (tmp_path / "python_docs.txt").write_text((corpus / "train.txt").read_text())
    assert main(["quickstart", "--output_dir", str(tmp_path), "--max_steps", "2"]) == 0
    shown = capsys.readouterr().out
    runs = Study.open(tmp_path).results()
    assert runs["source"].value_counts().tolist() == [3, 3, 3]
    means = runs.groupby("source")["test_perplexity"].mean()
    assert re.search(rf"shuffled.* {means['shuffled/markov_topics']:.1f} ±", shown)
    findings = run_quickstart(tmp_path, range(3), max_steps=2).findings
    assert len(findings) == 2
    assert all(finding in shown for finding in findings)
    assert "only a trial" in shown

    assert main(["report", str(tmp_path)]) == 0
    assert "only a trial" in " ".join(capsys.readouterr().out.split())


def test_documentation_keeps_prose_and_drops_code():
    text = "Return the sum of a\nand b. Too short."
    text += "\n\n>>> Add one and two and three.\n\nX = f(a[0], b[1])."
    assert list(prose_sentences(text)) == ["return the sum of a and b ."]
