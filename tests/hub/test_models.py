"""These tests push and pull checkpoints with the real clients, starting from empty caches."""

import getpass
import json
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoTokenizer

from tests.helpers import (
    MICRO,
    MICRO_PRETRAIN,
    ROOT,
    assert_same_weights,
    cli,
    flags,
    python,
)
from tilt_hf import TiltError, TiltForCausalLM, evaluate_run, pretrain, push_to_hub, transfer
from tilt_hf.cli.main import main
from tilt_hf.hub import repo
from tilt_hf.hub.markdown import escape
from tilt_hf.hub.model_card import is_edited
from tilt_hf.training.bodies.loading import load_for_inference


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(repo, "_WAITS", (0, 0, 0))


def published(hub, name="ada/model", revision=None):
    return hub.repos["model", name].files(revision)


def card_of(hub, name="ada/model"):
    return published(hub, name)["README.md"].decode()


def block(card, language, index=0):
    return re.findall(f"```{language}\n(.*?)\n```", card, re.S)[index]


def test_a_dry_run_shows_the_files_and_the_card_that_a_push_then_sends(hub, pretrained, capsys):
    command = ["push", str(pretrained().output_dir), "ada/model"]
    capsys.readouterr()
    assert main([*command, "--dry_run"]) == 0
    assert not hub.repos
    listed, card = capsys.readouterr().out.split("\n\n", 1)
    assert main(command) == 0
    assert card.strip() == card_of(hub).strip()
    sizes = {
        name: int(size.replace(",", "")) for size, name in map(str.split, listed.splitlines()[1:-1])
    }
    assert sizes == {
        name: len(data) for name, data in published(hub).items() if name != "README.md"
    }


def stranger(tmp_path, **more):
    return {"cwd": tmp_path, "env": {"HF_HOME": str(tmp_path / "empty"), "HF_TOKEN": None} | more}


def test_every_kind_of_run_loads_without_tilt_hf_and_its_card_runs(
    hub, pretrained, corpus, treebank, tmp_path
):
    masked = pretrained("lstm", "mlm")
    runs = {
        "clm": pretrained(),
        "mlm": masked,
        "lm": transfer(pretrained("lstm"), tmp_path / "lm", data=corpus, **MICRO),
        "parse": transfer(masked, tmp_path / "parse", task="parse", data=treebank, **MICRO),
        "probe": transfer(pretrained(), tmp_path / "probe", task="probe", **MICRO),
    }
    snippets = {}
    for kind, finished in runs.items():
        push_to_hub(finished, f"ada/{kind}")
        snippets[kind] = block(card_of(hub, f"ada/{kind}"), "python")
    local = block((runs["parse"].output_dir / "README.md").read_text(), "python")
    snippets["folder"] = local.replace("'.'", repr(str(runs["parse"].output_dir)))
    code = """
import json, sys, torch, transformers
sys.modules["tilt_hf"] = None
outputs = {}
for kind, snippet in json.loads(sys.argv[1]).items():
    exec(snippet, names := {})
    model, ids = names["model"], torch.tensor([[2, 5, 6, 7, 3]])
    assert type(model).__module__.startswith("transformers_modules")
    if "heads" in names:
        outputs[kind] = [names["heads"], names["relations"]]
    else:
        extra = {"columns": torch.tensor([2])} if kind == "probe" else {}
        outputs[kind] = model(ids, torch.ones_like(ids), **extra).logits.tolist()
causal = transformers.AutoModelForCausalLM.from_pretrained("ada/clm", trust_remote_code=True)
causal.save_pretrained("again")
causal = transformers.AutoModelForCausalLM.from_pretrained("again", trust_remote_code=True)
outputs["generated"] = causal.generate(ids[:, :3], max_new_tokens=4).tolist()
bare = transformers.AutoModel.from_pretrained("ada/clm", trust_remote_code=True)
outputs["bare"] = bare(ids).last_hidden_state.tolist()
print(json.dumps(outputs))
"""
    outputs = python(code, json.dumps(snippets), **stranger(tmp_path))

    ids = torch.tensor([[2, 5, 6, 7, 3]])
    for kind, finished in runs.items():
        model, tokenizer = load_for_inference(finished.output_dir)
        if kind == "parse":
            expected = list(model.parse([["The", "cat", "sleeps", "."]], tokenizer)[0])
            assert outputs["parse"] == outputs["folder"] == expected
        else:
            extra = {"columns": torch.tensor([2])} if kind == "probe" else {}
            assert outputs[kind] == model.cpu()(ids, torch.ones_like(ids), **extra).logits.tolist()
    for kind in ("parse", "probe"):  # the same snippets, with tilt_hf imported
        exec(snippets[kind], names := {})
        assert type(names["model"]).__module__.startswith("tilt_hf.")
    causal = TiltForCausalLM.from_pretrained(pretrained().output_dir)
    assert outputs["bare"] == causal.tilt(ids).last_hidden_state.tolist()
    assert outputs["generated"] == causal.generate(ids[:, :3], max_new_tokens=4).tolist()


def test_with_tilt_hf_no_remote_code_is_needed_or_run(hub, pretrained, corpus, tmp_path):
    source = pretrained().output_dir
    TiltForCausalLM.from_pretrained(source).push_to_hub("ada/model")  # the plain method works too
    AutoTokenizer.from_pretrained(source).push_to_hub("ada/model")
    code_files = [name for name in published(hub) if name.endswith(".py")]
    assert "modeling_tilt.py" in code_files
    hub.put("model", "ada/model", dict.fromkeys(code_files, b"raise SystemExit('remote code ran')"))
    code = """
import json, sys
import tilt_hf
assert not {"torch", "transformers"} & sys.modules.keys()
from transformers import AutoModel, AutoTokenizer
assert "tilt_hf.models.encoder" not in sys.modules
assert type(AutoModel.from_pretrained("ada/model")) is tilt_hf.TiltModel
from tilt_hf import transfer
assert AutoTokenizer.from_pretrained("ada/model")("<0").input_ids == [2, 5]
run = transfer("ada/model", "pulled", data=sys.argv[1], **json.loads(sys.argv[2]))
print(json.dumps(run.metrics))
"""
    metrics = python(code, corpus, json.dumps(MICRO), cold=True, **stranger(tmp_path))
    assert metrics == transfer(source, tmp_path / "local", data=corpus, **MICRO).metrics


def test_private_repos_revisions_and_offline_use(hub, pretrained, corpus, tmp_path):
    assert main(["push", str(pretrained().output_dir), "ada/model", "--private"]) == 0
    assert push_to_hub(pretrained("lstm"), "model", revision="lstm") == f"{hub.url}/ada/model"
    command = ["evaluate", "ada/model", "--revision", "lstm"]
    assert "hf auth login" in cli(*command, status=2, **stranger(tmp_path)).stderr
    online = cli(*command, **stranger(tmp_path, HF_TOKEN="hf_ada_read")).stdout
    assert json.loads(online) == pretrained("lstm").metrics

    hub.served.clear()
    assert cli(*command, **stranger(tmp_path, HF_HUB_OFFLINE="1")).stdout == online
    assert (
        "HF_HUB_OFFLINE"
        in cli(*command[:2], status=2, **stranger(tmp_path, HF_HUB_OFFLINE="1")).stderr
    )
    assert not hub.served
    pulled = transfer("ada/model", tmp_path / "run", revision="lstm", data=corpus, **MICRO)
    assert pulled.results["pretraining"] == pretrained("lstm").results


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "ada/absent"}, "ada/absent.*HF_TOKEN"),
        ({"model": "ada/model", "revision": "v9"}, "ada/model.*v9"),
        ({"model": "ada/model"}, "not a checkpoint"),
        ({"model": "./a/b/c"}, "folder ./a/b/c"),
        ({"model": "radnom"}, "radnom.*random"),
    ],
)
def test_a_model_that_cannot_be_pulled(arguments, message, hub, corpus, tmp_path):
    hub.put("model", "ada/model", {"README.md": b"empty"})
    with pytest.raises(TiltError, match=message):
        transfer(output_dir=tmp_path, data=corpus, **arguments)


def test_the_card_and_what_is_published(hub, pretrained, corpus, tmp_path, monkeypatch):
    data = shutil.copytree(corpus, tmp_path / "my | <b>data")
    source = shutil.copytree(pretrained().output_dir, tmp_path / "runs/encoder")
    settings = MICRO | {"data": data, "seed": 3, "trainable": ["final_norm"]}
    control = transfer(source, tmp_path / "runs/control", control="shuffled", **settings)
    far = transfer(source, tmp_path / "far/away/x", control="random", **settings)
    transfer(source, tmp_path / "runs/unlike", control="random_norm", **settings | {"max_steps": 2})
    pushing = ["--push_to_hub", "--hub_model_id=ada/model", "--hub_token=hf_ada"]
    arguments = flags(
        settings
        | {"model": source, "output_dir": tmp_path / "runs/main", "trainable": "final_norm"}
    )
    monkeypatch.delenv("HF_TOKEN")
    assert main(["transfer", *arguments, *pushing]) == 0
    assert ": random, random_norm, scratch." in card_of(hub)
    push_to_hub(tmp_path / "runs/main", "ada/model", token="hf_ada", controls=[tmp_path / "far"])

    assert {name for name in published(hub) if not name.endswith(".py")} == {
        *("README.md", "config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json", "results.json", "history.json"),
    }
    for name, content in published(hub).items():
        for secret in (
            str(tmp_path.parent),
            str(ROOT),
            f"{Path.home()}/",
            f"of-{getpass.getuser()}",
        ):
            assert secret.encode() not in content, name
    assert not any(b"hf_ada" in path.read_bytes() for path in (tmp_path / "runs/main").iterdir())

    card = card_of(hub)
    metrics = evaluate_run("ada/model", data)
    scores = {
        (r.dataset_split, r.metric_type): r.metric_value for r in ModelCard(card).data.eval_results
    }
    assert scores["test", "perplexity"] == metrics["test_perplexity"]
    for arm in (control, far):
        both = [escape(arm.metrics[f"{split}_perplexity"]) for split in ("validation", "test")]
        assert f"| {arm.results['settings']['control']} | 3 | {' | '.join(both)} |" in card
    assert "| random_norm |" not in card
    assert r"| name | ./my \| \<b\>data |" in card

    monkeypatch.chdir(tmp_path)
    for command in block(card, "sh").splitlines():
        assert main(shlex.split(command)[1:]) == 0
    assert_same_weights("reproduced", tmp_path / "runs/main")

    push_to_hub(source, "ada/encoder", token="hf_ada")
    assert "| shuffled | 3 |" in card_of(hub, "ada/encoder")


def test_a_card_that_a_release_wrote_counts_as_unedited():
    card = (ROOT / "tests/released/model_card.md").read_text("utf-8")
    assert not is_edited(card)
    assert is_edited(card.replace("## Limits", "## My limits"))


def test_an_edited_card_keeps_its_edits(hub, pretrained, tmp_path):
    folder = shutil.copytree(pretrained().output_dir, tmp_path / "run")
    edited = (folder / "README.md").read_text().replace("## Limits", "## My limits")
    (folder / "README.md").write_text(edited)
    push_to_hub(folder, "ada/model")
    assert "## My limits" in card_of(hub)
    assert "name = 'ada/model'" in block(card_of(hub), "python")
    assert "--model ada/model " in block(card_of(hub), "sh")


@pytest.mark.parametrize(
    ("token", "settings", "message"),
    [
        (None, {}, "write access.*HF_TOKEN"),
        ("wrong", {}, "push to.*HF_TOKEN"),
        ("hf_ada_read", {}, "permission"),
        ("hf_ada", {"hub_model_id": "bob/new"}, "permission"),
        ("hf_ada", {"hub_model_id": "bob/public"}, "permission"),
        ("hf_bob", {"hub_model_id": "bob/public", "hub_private_repo": True}, "bob/public.*private"),
        ("hf_ada", {"hub_model_id": "not a name"}, "'not a name'"),
    ],
)
def test_a_push_that_cannot_work_is_refused_before_training(
    token, settings, message, hub, tmp_path, monkeypatch
):
    hub.put("model", "bob/public", {})
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(TiltError, match=message):
        pretrain(
            output_dir=tmp_path / "run",
            push_to_hub=True,
            hub_token=token,
            **MICRO_PRETRAIN,
            **settings,
        )
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize(
    "faults",
    [{"create": [429], "commit": [429, 503]}, {"lfs_put": ["drop"]}, {"commit": ["drop"]}],
    ids=["rate limit", "dropped upload", "dropped commit"],
)
def test_a_passing_fault_is_retried(faults, hub, pretrained):
    hub.faults.update(faults)
    push_to_hub(pretrained(), "ada/model")
    assert not any(hub.faults.values())
    weights = (pretrained().output_dir / "model.safetensors").read_bytes()
    assert published(hub)["model.safetensors"] == weights


@pytest.mark.parametrize(("fault", "message"), [(429, "rate limit"), ("drop", "connection")])
def test_a_failed_push_never_costs_the_run(fault, message, hub, pretrained, tmp_path):
    settings = MICRO_PRETRAIN | {"output_dir": tmp_path / "model", "push_to_hub": True}
    hub.faults["commit"] = [fault] * 4
    with pytest.raises(TiltError, match=f"{message}.*{re.escape(str(tmp_path))}"):
        pretrain(**settings)
    assert_same_weights(tmp_path / "model", pretrained().output_dir)
    assert not published(hub)
    pretrain(**settings)
    assert "model.safetensors" in published(hub)


def test_a_rate_limit_is_waited_out_as_the_hub_asks(hub, pretrained, monkeypatch):
    waits = []
    monkeypatch.setattr("tilt_hf.hub.repo.time", SimpleNamespace(sleep=waits.append))
    hub.faults["commit"] = ["limit"]
    push_to_hub(pretrained(), "ada/model")
    assert waits == [138]
