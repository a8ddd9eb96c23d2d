import ast
import json
import logging
import math
import re
import runpy
import shlex
import shutil
import statistics
from pathlib import Path

import pytest

from tests.helpers import ROOT, weights
from tilt_hf import Study, TiltError, describe
from tilt_hf.cli.arguments import given_settings
from tilt_hf.cli.main import build_parser
from tilt_hf.config.controls import CONTROLS
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.tasks import TASKS
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.study.builtin import BUILT_IN
from tilt_hf.study.file.layers import KEYS
from tilt_hf.study.file.parse import SLURM_KEYS
from tilt_hf.training.evaluating import score_settings

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    pattern = f"```{language}\n(.*?)```"
    return [block for page in PAGES for block in re.findall(pattern, page.read_text("utf-8"), re.S)]


def check_first(names, out):
    kept, shuffled = names["kept"], names["shuffled"]
    assert ast.literal_eval(out) == [round(r.metrics["test_perplexity"]) for r in (kept, shuffled)]
    source, name = (
        weights(names["model"].output_dir),
        "tilt.encoder.layers.0.attention.output.weight",
    )
    assert weights(kept.output_dir)[name].equal(source[name])
    assert not weights(shuffled.output_dir)[name].equal(source[name])


def check_objects(names, out):
    assert names["run"].results["data"]["name"] == "<DatasetDict>"
    assert names["run"].results["pretraining"]["source"]["kind"] == "token_ids"
    assert names["run"].results["callbacks"][0]["name"] == "EarlyStoppingCallback"


def check_transfer_trainer(names, out):
    assert 1 < float(out.splitlines()[-1]) < 55  # better than chance
    assert names["trainer"].freezer.verified


def check_own_task(names, out):
    assert names["run"].results["settings"]["control"] == "halved"
    assert names["run"].metrics["test_accuracy"] > 0.7
    del TASKS["is_long"], CONTROLS["halved"]  # so that no other test sees them


def check_datasets(names, out):
    assert next(iter(names["sentences"]["train"]))["text"].startswith("<")
    assert next(iter(names["problems"]["train"]))["label"] in (0, 1)


def check_warm_start(names, out):
    assert type(names["model"]).__name__ == "LlamaForCausalLM"
    assert names["model"].config.vocab_size == len(names["tokenizer"])
    assert [group["muon"] for group in names["optimizer"].param_groups] == [False, False, True]


def check_curriculum(names, out):
    assert [len(row) for row in names["rows"]["labels"]] == [32] * 10


def check_language(names, out):
    assert len(names["rows"]) == 1000
    assert re.fullmatch(r"(<\d+|\d+>)( <\d+| \d+>)+\n", out)


def check_generation(names, out):
    assert re.search(r"'generated_text': '<1 <2( <\d+| \d+>)*'", out)


def check_nilm(names, out):
    row = ast.literal_eval(out)
    assert row["label"] == statistics.median(map(int, row["input"].split()))


def check_pretraining(names, out):
    assert names["run"].results["settings"]["objective"] == "mlm"
    assert 0 < float(out) < math.log(505)  # better than chance


def check_config(names, out):
    assert names["config"].hidden_size == 64
    assert json.loads(Path("runs/config/results.json").read_text())["settings"]["seed"] == 1


def check_callback(names, out):
    body, source = names["model"].tilt.encoder, weights("runs/demo")
    moved = {n for n, p in body.named_parameters() if not p.equal(source[f"tilt.encoder.{n}"])}
    assert moved == {"final_norm.weight", "final_norm.bias"}
    assert len(names["callback"].verified) == len(list(body.parameters())) - 2


# What each snippet must have done, in the order of the pages.
CHECKS = [
    check_first,
    check_datasets,
    check_objects,
    check_warm_start,
    check_curriculum,
    check_language,
    check_generation,
]
CHECKS += [check_nilm, check_pretraining, check_objects, check_transfer_trainer, check_own_task]
CHECKS += [check_config, check_callback]


@pytest.mark.parametrize(
    ("snippet", "check"),
    list(zip(blocks("python"), CHECKS, strict=True)),
    ids=[check.__name__ for check in CHECKS],
)
def test_each_snippet_does_what_its_page_says(
    snippet, check, corpus, brief_lessons, tmp_path, monkeypatch, capsys
):
    snippet = snippet.replace("(config, tokenizer)", "(config, tokenizer, max_steps=3)")
    if 'data="ptb"' in snippet:
        snippet = snippet.replace('"ptb"', repr(str(corpus))).replace(
            '"tiny"', '"tiny", max_steps=2'
        )
    if '"train.txt"' in snippet:
        shutil.copytree(corpus, tmp_path, dirs_exist_ok=True)
        snippet = snippet.replace('"tiny"', '"tiny", max_steps=2')
        snippet = snippet.replace("vocab_size=100", "vocab_size=100, num_sentences=200")
    monkeypatch.chdir(ROOT if '"tilt_hf/artlang"' in snippet else tmp_path)
    # If DeepSpeed is installed, its first import logs a notice to standard output.
    monkeypatch.setattr(logging.getLogger("DeepSpeed"), "disabled", True)
    exec(snippet, names := {})
    check(names, capsys.readouterr().out)


def test_the_example_study_and_grammar_are_read(corpus, tmp_path):
    (tmp_path / "depth.yaml").write_text(*blocks('yaml title="depth.yaml"'))
    study = Study(tmp_path / "depth.yaml", tmp_path / "out", data={"ptb": corpus})
    assert study.verdicts() == {"structure": "not run", "depth": "not run"}
    (tmp_path / "g.pcfg").write_text(*blocks("text"))
    assert describe(tmp_path / "g.pcfg", num_sentences=100).summary()["distinct words"] == 6


def test_the_learnability_tutorials_study_is_read(corpus, tmp_path):
    (tmp_path / "orders.yaml").write_text(*blocks('yaml title="orders.yaml"'))
    study = Study(tmp_path / "orders.yaml", tmp_path / "out", data={"ptb": corpus})
    assert study.verdicts() == {"english": "not run"}


def test_the_tutorials_layer_is_the_example():
    [shown] = blocks('python title="layer.py"')
    assert (ROOT / "examples/layer.py").read_text("utf-8").endswith(shown)


def test_every_key_of_a_study_is_in_the_manual():
    page = (ROOT / "docs/study_files.md").read_text("utf-8")
    assert not [key for key in (*KEYS, *SLURM_KEYS, *BUILT_IN) if f"`{key}`" not in page]


def test_the_gallery_is_current():
    page = runpy.run_path(str(ROOT / "docs/gallery.py"))["page"]()
    assert page == (ROOT / "docs/gallery.md").read_text("utf-8")


def resolved(command):
    """The settings of a command that trains or scores. Any other is only parsed."""
    words = shlex.split(command, comments=True)[1:]
    given = given_settings(build_parser()[0].parse_args(words))
    given.pop("dry_run", None)
    if words[0] == "evaluate" and "task" in given:
        return score_settings(given.pop("run"), given.pop("task"), {"data": None} | given)
    kind = {"pretrain": PretrainConfig, "transfer": TransferConfig}.get(words[0])
    return kind(**{"output_dir": "runs"} | given) if kind else given


def test_each_command_resolves():
    with pytest.raises(TiltError, match="Unknown task"):
        resolved("tilt-hf transfer --model random --task nonsense")
    lines = [line for block in blocks("sh") for line in block.splitlines()]
    commands = [line.partition(" > ")[0] for line in lines if line.startswith("tilt-hf ")]
    assert len(commands) > 10
    for command in commands:
        resolved(command)
