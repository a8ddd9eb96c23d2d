"""Tests a user's own layer or model: its checks, identity, checkpoints and studies."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, MambaConfig
from transformers.models.mamba.modeling_mamba import MambaMixer

import tilt_hf
from tests.helpers import (
    MICRO,
    MICRO_PRETRAIN,
    MICRO_SHAPE,
    ROOT,
    assert_same_weights,
    cli,
    forked,
    interrupted_after,
    python,
    results,
    weights,
)
from tests.study.tools import micro_study
from tilt_hf import (
    PretrainConfig,
    Study,
    TiltConfig,
    TiltError,
    TiltForCausalLM,
    TiltModel,
    evaluate_run,
    pretrain,
    register_layer,
    transfer,
    transplant,
)
from tilt_hf.models.mamba import Mamba
from tilt_hf.models.user_classes import USER_CLASSES
from tilt_hf.study.executors.worker import perform_run
from tilt_hf.training.bodies.layer_checks import check_layers
from tilt_hf.training.bodies.loading import Checkpoint
from tilt_hf.training.bodies.parts import select_tensors
from tilt_hf.user_code import load_class

FILES = ROOT / "tests/user_files"
TRUSTED = MICRO_PRETRAIN | {"trust_code": True}
MODEL = f"{FILES}/model.py:GruForCausalLM"
SUBTLE = f"{FILES}/model.py:SubtlyWrongForCausalLM"
OF_A_MODEL = {name: value for name, value in TRUSTED.items() if name != "num_attention_heads"}
KINDS = {
    "layer": TRUSTED | {"encoder": f"{FILES}/layers.py:Convolution", "attention_every": 2},
    "model": OF_A_MODEL | {"architecture": MODEL},
}


def layer(name):
    return f"{FILES}/layers.py:{name}"


def config_of(name, **values):
    return TiltConfig(register_layer(layer(name)), vocab_size=30, **MICRO_SHAPE, **values)


@pytest.fixture
def copied(tmp_path):
    """Copy the user's files to a folder where a test may edit them."""
    return shutil.copytree(FILES, tmp_path / "mine", ignore=shutil.ignore_patterns("__pycache__"))


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture(scope="module", params=KINDS)
def trained(request, tmp_path_factory):
    settings = KINDS[request.param]
    return settings, pretrain("zipf", tmp_path_factory.mktemp("user") / "run", **settings)


@pytest.fixture
def as_a_stranger(monkeypatch):
    """Make this process forget every user class that it has loaded."""
    known = dict(USER_CLASSES)
    USER_CLASSES.clear()
    yield
    USER_CLASSES.update(known)


@pytest.mark.parametrize(
    ("name", "bidirectional"),
    [("Convolution", False), ("Recurrent", False), ("Recurrent", True), ("MaskedMean", True)],
)
def test_a_padded_batch_gives_what_each_sentence_gives_alone(name, bidirectional):
    torch.manual_seed(0)
    model = TiltModel(config_of(name, bidirectional=bidirectional, num_hidden_layers=2)).eval()
    ids, mask = torch.randint(5, 30, (6, 40)), torch.rand(6, 40) < torch.rand(6, 1) + 0.2
    together = model(ids, mask.long()).last_hidden_state
    for row, real, states in zip(ids, mask, together, strict=True):
        expected = model.embeddings(row[real])[None] * 4
        if name != "Recurrent":
            expected = expected + tilt_hf.models.layers.sinusoids(torch.arange(real.sum()), 16)
        for block in model.encoder.layers:
            given = [torch.ones(1, real.sum(), dtype=torch.bool)] if name == "MaskedMean" else []
            expected = expected + block.attention.layer(block.attention_norm(expected), *given)
            expected = expected + block.feed_forward(block.feed_forward_norm(expected))
        torch.testing.assert_close(states[real], model.encoder.final_norm(expected)[0])


def test_a_layer_gets_its_options_and_keeps_its_initialisation():
    options = {"encoder_options": {"kernel_size": 5}, "attention_every": 2, "num_hidden_layers": 4}
    blocks = TiltForCausalLM(config_of("Convolution", **options)).tilt.encoder.layers
    assert [hasattr(block.attention, "layer") for block in blocks] == [True, False, True, False]
    third = blocks[2].attention.layer
    assert (third.layer_idx, third.conv.kernel_size) == (2, (5,))
    assert third.inputs.bias.eq(0.5).all()


@pytest.mark.parametrize(("use_positions", "is_blind"), [(None, False), (False, True)])
def test_a_transformer_without_positions_cannot_tell_repeats_apart(use_positions, is_blind):
    model = TiltModel(TiltConfig(vocab_size=9, use_positions=use_positions, **MICRO_SHAPE)).eval()
    states = model(torch.full((1, 3), 7)).last_hidden_state[0]
    assert torch.allclose(states[0], states[2], atol=1e-5) == is_blind
    assert model.config.format_version == 1 + is_blind


@pytest.mark.parametrize(
    ("name", "objective", "cause"),
    [
        ("SeesTheNext", "clm", "not causal"),
        ("LeaksBehindAClosedGate", "clm", "not causal"),
        ("LeaksLate", "clm", "not causal"),
        ("LeaksInTraining", "clm", "not causal"),
        ("Overflows", "clm", "not finite"),
        ("GrowsASavedCache", "clm", "persistent=False"),
        ("TimeFirst", "clm", "rows of a batch"),
        ("TimeFirst", "mlm", "rows of a batch"),
        ("BatchNormalised", "mlm", "rows of a batch"),
        ("ScalesByLength", "clm", "padding"),
        ("IgnoresItsMask", "mlm", "padding"),
        ("KeepsAState", "clm", "state"),
        ("ReturnsATuple", "clm", "tuple"),
        ("HasAShortTable", "clm", r"layers.py, line \d+"),
        ("LosesItsFeatures", "clm", "saved and loaded"),
        ("FailsToBuild", "clm", "divisible"),
    ],
)
def test_a_faulty_layer_is_refused_before_anything_is_written(name, objective, cause, tmp_path):
    with pytest.raises(TiltError, match=f"{name}.*{cause}"):
        pretrain("zipf", tmp_path / "run", encoder=layer(name), objective=objective, **TRUSTED)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["Fourier", "Delayed", "Spectral", "Recurrent", "Experts"])
def test_an_unusual_layer_passes_the_checks_unchanged(name):
    model = TiltForCausalLM(config_of(name))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert check_layers(model, 600)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"encoder": layer("Convolution"), "trust_code": False}, "trust_code"),
        ({"architecture": MODEL, "trust_code": False}, "trust_code"),
        ({"encoder": layer("Convolution"), "encoder_options": "kernel=2"}, "kernel"),
        ({"encoder": layer("Convolution"), "attention_every": 3}, "attention_every"),
        ({"encoder": "lstm", "use_positions": False}, "use_positions"),
        ({"encoder": f"{FILES}/layers.py"}, "class"),
        ({"encoder": MODEL}, "architecture"),
        ({"architecture": layer("Convolution")}, "encoder"),
        ({"architecture": f"{FILES}/model.py:ChangedGpt2"}, "config_class"),
        ({"architecture": MODEL, "encoder_options": "faults=1"}, "faults"),
        ({"architecture": MODEL, "encoder_options": "fault=later"}, "not causal"),
        ({"architecture": SUBTLE, "encoder_options": "fault=training"}, "not causal"),
        ({"architecture": SUBTLE, "encoder_options": "fault=chunk"}, "not causal"),
        ({"architecture": SUBTLE, "encoder_options": "fault=unsaved"}, "persistent"),
        ({"architecture": MODEL, "encoder_options": "fault=rows"}, "rows of a batch"),
        ({"architecture": MODEL, "encoder_options": "fault=length"}, "Padding"),
    ],
)
def test_a_mistake_is_named(settings, named, tmp_path):
    with pytest.raises(TiltError, match=named):
        pretrain("zipf", tmp_path / "run", **OF_A_MODEL | settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("chunk", [16, 20, 64, 128, 256])
def test_a_leak_at_one_position_of_a_chunk_is_found(chunk):
    config = config_of("LeaksAtTheEndOfAChunk", encoder_options={"chunk": chunk})
    with pytest.raises(TiltError, match="not causal"):
        check_layers(TiltForCausalLM(config), chunk + 5)


def test_a_model_too_large_to_save_for_the_check_is_still_reloaded(tmp_path, monkeypatch):
    monkeypatch.setattr("tilt_hf.training.bodies.loading._MAX_SAVED_PARAMETERS", 0)
    settings = OF_A_MODEL | {"architecture": SUBTLE, "max_steps": 1}
    pretrain("zipf", tmp_path / "right", **settings)
    with pytest.raises(TiltError, match="persistent"):
        pretrain("zipf", tmp_path / "wrong", encoder_options="fault=unsaved", **settings)


def test_every_kind_of_tensor_survives_resuming_loading_and_a_transplant(tmp_path):
    settings = TRUSTED | {"encoder": layer("Assorted"), "save_steps": 4, "max_steps": 6}
    run = pretrain("zipf", tmp_path / "a", **settings)
    with interrupted_after(4):
        pretrain("zipf", tmp_path / "b", **settings)
    pretrain("zipf", tmp_path / "b", **settings)
    assert_same_weights(tmp_path / "a", tmp_path / "b")
    assert evaluate_run(run)["validation_loss"] == pytest.approx(run.metrics["validation_loss"])

    model = AutoModelForCausalLM.from_pretrained(run.output_dir)
    model(torch.tensor([[2, 7, 9]]))  # which leaves a result with a gradient in the layer
    inputs, original = torch.randn(1, 3, 16), model.tilt.encoder.layers[0].attention.layer
    copies = [Checkpoint.open(model).model()]
    for chosen in ({}, {"layers": [0]}, {"parts": "attention"}):
        copies.append(transplant(model, vocab_size=9, **chosen))
    for copy in copies:
        mixer = copy.tilt.encoder.layers[0].attention.layer
        assert mixer.again.weight is mixer.linear.weight
        assert torch.equal(mixer(inputs), original(inputs))


def test_a_layer_is_no_part_of_the_feed_forward_blocks():
    chosen = select_tensors(TiltModel(config_of("Convolution")), ["feed_forward"], None)
    assert chosen
    assert all(".feed_forward." in name for name in chosen)


def test_the_best_weights_come_with_their_buffers(corpus, tmp_path):
    settings = MICRO | MICRO_SHAPE | {"trust_code": True, "encoder": layer("CountsSteps")}
    settings |= {"eval_steps": 1, "learning_rate": 1.0, "warmup_steps": 0.9, "patience": 0}
    compute = transfer("scratch", tmp_path, data=corpus, **settings).results["compute"]
    counted = weights(tmp_path)["tilt.encoder.layers.0.attention.layer.steps"]
    assert counted == compute["best_step"] < compute["steps"]


def test_a_run_resumes_bit_for_bit(trained, tmp_path):
    settings, whole = trained
    with interrupted_after(4):
        pretrain("zipf", tmp_path, save_steps=4, **settings)
    assert (tmp_path / "checkpoint-4/user_code").is_dir()
    pretrain("zipf", tmp_path, save_steps=4, **settings)
    assert_same_weights(tmp_path, whole.output_dir)
    assert str(FILES) not in (tmp_path / "results.json").read_text()


def test_a_checkpoint_runs_its_code_only_when_trusted(trained, corpus, tmp_path, as_a_stranger):
    run = trained[1]
    calls = (
        lambda **trust: evaluate_run(run, **trust),
        lambda **trust: transplant(run.output_dir, vocab_size=9, **trust),
        lambda **trust: transfer(run, tmp_path / "lm", data=corpus, **MICRO, **trust),
    )
    for call in calls:
        USER_CLASSES.clear()
        with pytest.raises(TiltError, match="trust_code"):
            call()
        assert not USER_CLASSES
        call(trust_code=True)
    assert evaluate_run(run)["validation_loss"] == pytest.approx(run.metrics["validation_loss"])

    before, after = weights(run.output_dir), weights(tmp_path / "lm")
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if "embed" not in name and "lm_head" not in name}
    assert evaluate_run(tmp_path / "lm") == pytest.approx(results(tmp_path / "lm")["metrics"])
    untrained = transplant(tmp_path / "lm", vocab_size=len(after["lm_head.bias"]))
    assert not torch.equal(untrained.lm_head.weight, after.get("lm_head.weight", torch.zeros(1)))


def test_edited_code_in_a_checkpoint_is_refused(trained, tmp_path, as_a_stranger):
    folder = shutil.copytree(trained[1].output_dir, tmp_path / "run")
    edit(folder / "user_code/user_module.py", "from torch import nn", "from torch import nn  #")
    with pytest.raises(TiltError, match="changed"):
        evaluate_run(folder, trust_code=True)


LOAD = """
import json, sys, torch
sys.modules["tilt_hf"] = None
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
print(json.dumps(model(torch.tensor([[2, 7, 9]])).logits.tolist()))
"""


def test_a_push_publishes_the_code_only_on_request(trained, hub, corpus, tmp_path):
    settings, run = trained
    expected = tilt_hf.training.bodies.loading.load_model(run.output_dir)
    expected = expected(torch.tensor([[2, 7, 9]])).logits
    tilt_hf.push_to_hub(run, "ada/mine", include_code=True)
    for name in (run.output_dir, "ada/mine"):
        torch.testing.assert_close(torch.tensor(python(LOAD, name)), expected)

    tilt_hf.push_to_hub(run, "ada/mine")
    published = hub.repos["model", "ada/mine"].files()
    assert not [name for name, content in published.items() if b"nn.GRU(" in content]
    if "encoder" in settings:
        words = ["transfer", "--model=ada/mine", f"--data={corpus}", "--dry_run", "--trust_code"]
        assert "register_layer" in cli(*words, status=2).stderr
        cli(*words, f"--encoder={settings['encoder']}")


def test_a_stock_save_holds_no_code_of_the_user_until_it_is_added(tmp_path, as_a_stranger):
    model = TiltForCausalLM(config_of("Convolution")).eval()
    model.save_pretrained(tmp_path)
    assert not [file for file in tmp_path.rglob("*.py") if "nn.GRU(" in file.read_text()]
    ids = torch.tensor([[2, 7, 9]])
    assert torch.equal(
        AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, model(ids).logits
    )
    tilt_hf.save_user_code(model, tmp_path)
    USER_CLASSES.clear()
    with pytest.raises(ValueError, match="trust_remote_code"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (
        transplant(tmp_path, vocab_size=9, trust_code=True).config.encoder == model.config.encoder
    )


@pytest.mark.parametrize(
    ("key", "address", "file", "old", "new"),
    [
        ("encoder", "layers.py:Convolution", "layers.py", "gate.sigmoid()", "gate.tanh()"),
        ("encoder", "layers.py:Convolution", "helpers_of_layers.py", "1.0", "2.0"),
        ("architecture", "model.py:GruForCausalLM", "model.py", "LayerNorm", "RMSNorm"),
    ],
)
def test_an_edit_makes_another_run(key, address, file, old, new, copied, tmp_path):
    settings = OF_A_MODEL | {key: f"{copied}/{address}"}
    first = pretrain("zipf", tmp_path / "a", **settings)
    assert pretrain("zipf", tmp_path / "a", **OF_A_MODEL | {key: f"{FILES}/{address}"}) == first
    edit(copied / file, old, new)
    with pytest.raises(TiltError, match="@"):
        pretrain("zipf", tmp_path / "a", **settings)
    assert pretrain("zipf", tmp_path / "b", **settings).metrics != first.metrics
    assert evaluate_run(first)["validation_loss"] == pytest.approx(first.metrics["validation_loss"])


def test_an_imported_class_that_was_edited_is_read_again(copied, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(copied)
    (copied / "layers.py").rename(copied / "imported_layers.py")
    stale = __import__("imported_layers").Convolution
    edit(copied / "imported_layers.py", "gate.sigmoid()", "gate.sin()")
    given = pretrain("zipf", tmp_path / "a", encoder=stale, **MICRO_PRETRAIN)
    del sys.modules["imported_layers"]
    words = ["evaluate", tmp_path / "a", "--trust_code"]
    loss = json.loads(cli(*words).stdout[cli(*words).stdout.index("{") :])["validation_loss"]
    assert loss == pytest.approx(given.metrics["validation_loss"])


SCRIPT = f"""
import pytest, tilt_hf, torch

class Mine(torch.nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)

run = tilt_hf.pretrain("zipf", "run", encoder=Mine, **{MICRO_PRETRAIN!r})
assert not (run.output_dir / "user_code").exists()
assert tilt_hf.evaluate_run(run)["validation_loss"] == pytest.approx(run.metrics["validation_loss"])
with pytest.raises(tilt_hf.TiltError, match="file of its own"):
    tilt_hf.Study("generalisation", "study", encoder=Mine, trust_code=True)
"""


def test_a_class_from_a_notebook_trains_but_is_not_copied(tmp_path):
    forked(f"import __main__; exec({SCRIPT!r}, vars(__main__))", cwd=tmp_path)
    assert results(tmp_path / "run")["body"]["encoder"].startswith("Mine@")


def test_a_model_object_of_an_unregistered_class_transfers(corpus, tmp_path):
    model_class = load_class(MODEL).kind
    model = model_class(model_class.config_class(hidden_size=8))
    run = transfer(model, tmp_path, data=corpus, **MICRO)
    assert torch.equal(weights(tmp_path)["gru.weight_hh_l0"], model.gru.weight_hh_l0)
    assert run.results["model_code_sha256"].startswith("GruForCausalLM@")
    assert not hasattr(model.config, "user_model")


def test_shuffling_keeps_each_gate_and_projection_apart():
    for name, tensor, count in (
        ("Recurrent", "gru.weight_hh_l0", 3),
        ("Convolution", "inputs.weight", 2),
    ):
        model = TiltForCausalLM(config_of(name))
        shuffled = transplant(model, vocab_size=30, weights="shuffled")
        path = f"tilt.encoder.layers.0.attention.layer.{tensor}"
        before, after = (network.get_parameter(path).chunk(count) for network in (model, shuffled))
        for old, new in zip(before, after, strict=True):
            assert not torch.equal(old, new)
            assert torch.equal(old.flatten().sort().values, new.flatten().sort().values)


@pytest.mark.parametrize(
    ("body", "tolerance"),
    [
        ({"encoder": layer("Recurrent")}, 0.005),
        ({"encoder": layer("Recurrent"), "encoder_options": {"expand": 3}}, 0.005),
        ({"encoder": "mamba"}, 0.005),
        ({"encoder": "lstm"}, 0.03),
        ({"architecture": MODEL}, 0.03),
    ],
)
def test_parameters_are_matched_to_the_transformers(body, tolerance, tmp_path):
    settings = MICRO | {"max_steps": 1, "validation_sentences": 2, "trust_code": True}
    run = pretrain("zipf", tmp_path, match_parameters=True, **settings, **body)
    of_a_transformer = 2 * (4 * 64 * 65 + 64 * 128 + 128 + 128 * 64 + 64 + 4 * 64) + 2 * 64
    assert run.results["compute"]["body_parameters"] == pytest.approx(of_a_transformer, tolerance)


def test_mamba_computes_what_the_reference_does():
    torch.manual_seed(0)
    ours, reference = Mamba(24), MambaMixer(MambaConfig(hidden_size=24), 0)
    reference.load_state_dict(ours.state_dict())
    inputs = torch.randn(3, 17, 24)
    outputs = ours(inputs), reference(inputs)
    torch.testing.assert_close(*outputs)
    for output in outputs:
        output.square().sum().backward()
    gradients = (
        {n: p.grad for n, p in network.named_parameters()} for network in (ours, reference)
    )
    torch.testing.assert_close(*gradients)
    steps = torch.nn.functional.softplus(ours.dt_proj.bias)
    assert 1e-3 <= steps.min() < steps.max() <= 0.1


def test_a_study_runs_a_layer_and_a_model_in_its_workers(corpus, copied, tmp_path):
    described = micro_study(corpus, controls=["scratch"], encoders=["lstm"])
    described["pretrain"] = {"hidden_size": 16, "vocab_size": 20, "validation_sentences": 20}
    added = {"encoder": f"{copied}/layers.py:Convolution", "architecture": MODEL}
    with pytest.raises(TiltError, match="trust_code"):
        Study(described, tmp_path / "s", **added)
    with pytest.raises(TiltError, match="not causal"):
        Study(described, tmp_path / "s", encoder=layer("SeesTheNext"), trust_code=True)
    study = Study(described, tmp_path / "s", trust_code=True, **added)
    assert study.run(workers=1) == {"done": 9, "running": 0, "failed": 0, "left": 0}
    assert set(study.results()["encoder"]) == {"lstm", "Convolution", "GruForCausalLM"}
    assert str(tmp_path) not in (tmp_path / "s/study.json").read_text()

    edit(copied / "layers.py", "gate.sigmoid()", "gate.tanh()")
    edited = Study(described, tmp_path / "s", trust_code=True, **added)
    new = edited.runs().keys() - study.runs().keys()
    assert len(new) == 3
    assert all("Convolution" in run for run in new)

    edited._folder.save_plan(edited._plan)
    edit(copied / "layers.py", "gate.tanh()", "gate.cos()")
    job = next(edited._jobs[run] for run in new if not edited._jobs[run].needs)
    assert perform_run(edited._folder, job) == "failed"


def test_a_model_may_import_its_neighbours_relatively(copied, tmp_path, as_a_stranger):
    (copied / "sizes.py").write_text("WIDTH = 8\n")
    edit(copied / "model.py", "import torch\n", "import torch\nfrom .sizes import WIDTH\n")
    edit(copied / "model.py", "self.hidden_size = hidden_size", "self.hidden_size = WIDTH")
    settings = OF_A_MODEL | {"architecture": f"{copied}/model.py:GruForCausalLM", "max_steps": 1}
    first = pretrain("zipf", tmp_path / "a", **settings)
    edit(copied / "sizes.py", "8", "6")
    assert pretrain("zipf", tmp_path / "b", **settings).results["body"]["hidden_size"] == 6
    USER_CLASSES.clear()
    rescored = evaluate_run(first, trust_code=True)["validation_loss"]
    assert rescored == pytest.approx(first.metrics["validation_loss"])


@pytest.mark.parametrize("text", ["import no_such_kernels", "def broken(:"])
def test_a_file_that_cannot_be_imported_is_named_with_its_line(text, tmp_path):
    (tmp_path / "mine.py").write_text(f"\n{text}\n")
    with pytest.raises(TiltError, match=r"mine.py, line 2"):
        register_layer(f"{tmp_path}/mine.py:Layer")


def test_a_checkpoint_refuses_a_package_that_has_changed(tmp_path, monkeypatch, as_a_stranger):
    package = tmp_path / "changing_package"
    package.mkdir()
    code = "from torch import nn\nclass Layer(nn.Identity):\n    pass\n"
    (package / "__init__.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    run = pretrain("zipf", tmp_path / "run", encoder="changing_package:Layer", **TRUSTED)
    USER_CLASSES.clear()
    evaluate_run(run, trust_code=True)
    USER_CLASSES.clear()
    edit(package / "__init__.py", "nn.Identity", "nn.Softplus")
    with pytest.raises(TiltError, match="changing_package:Layer"):
        evaluate_run(run, trust_code=True)


def test_a_stock_object_does_not_vouch_for_the_code_in_its_folder(trained, tmp_path, as_a_stranger):
    model = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1))
    stored = json.loads((trained[1].output_dir / "config.json").read_text())
    model.config.user_model = stored.get("user_model") or stored["encoder"]
    model.config.name_or_path = str(trained[1].output_dir)
    for given in (model, model.config):
        with pytest.raises(TiltError, match="trust_code"):
            pretrain("zipf", tmp_path, architecture=given, **MICRO)
    assert not USER_CLASSES


def test_options_are_what_a_config_can_hold():
    def options(**given):
        return PretrainConfig.preview(source="zipf", encoder="mamba", encoder_options=given).shape()

    expected = {"rate": 0.5, "sizes": [[1, 2]], "mode": "true"}
    given = {"rate": np.float32(0.5), "sizes": ((1, 2),), "mode": "true"}
    assert options(**given)["encoder_options"] == expected
    for value in (torch.tanh, float("inf"), {1: 2}):
        with pytest.raises(TiltError, match="odd"):
            options(odd=value)
