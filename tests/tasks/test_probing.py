import pytest
import torch

from tests.helpers import MICRO, weights
from tilt_hf import TiltConfig, TiltError, TiltModel, evaluate_run, transfer
from tilt_hf.tasks import probing

HALF = 16


@pytest.fixture(autouse=True)
def less_data(monkeypatch):
    monkeypatch.setattr(probing, "SIZES", {"train": 9000, "validation": 200, "test": 1000})


def copier(offset, bidirectional):
    """Build an LSTM whose output is its input at `offset`, and nothing else.

    In each layer one half of the state stores the input, and the other half what the first held a
    step before. Only that second half is passed on. Run backwards, the delay looks ahead.
    """
    config = TiltConfig(
        "lstm", 105, HALF, abs(offset), lstm_hidden_size=2 * HALF, bidirectional=bidirectional
    )
    model, identity = TiltModel(config).requires_grad_(False), torch.eye(HALF)
    for parameter in model.encoder.parameters():
        parameter.zero_()
    start = 0
    for layer in model.encoder.layers:
        lstm = layer.backwards if offset > 0 else layer.forwards
        # torch's order of gates is input, forget, cell, output.
        lstm.bias_ih_l0.copy_(torch.tensor([20.0, -20, 0, 20]).repeat_interleave(2 * HALF))
        lstm.weight_ih_l0[4 * HALF : 5 * HALF, start : start + HALF] = identity
        lstm.weight_hh_l0[5 * HALF : 6 * HALF, :HALF] = 2 * identity
        start = 3 * HALF if offset > 0 else HALF
    model.encoder.projection.weight[:, start : start + HALF] = 4 * identity
    return model


@pytest.mark.parametrize(("offset", "bidirectional"), [(-2, False), (-1, True), (3, True)])
def test_a_copied_offset_is_found_and_no_other(offset, bidirectional, tmp_path):
    copier(offset, bidirectional).save_pretrained(tmp_path / "copier")
    settings = MICRO | {"task": "probe", "max_steps": 100, "batch_size": 32, "learning_rate": 0.03}
    settings["mixed_precision"] = "bf16" if offset == -2 else "no"  # scoring is in fp32 either way
    run = transfer(tmp_path / "copier", tmp_path / "run", **settings)
    accuracy = dict(run.metrics["test_accuracy_by_offset"])
    expected = [-6, -3, -2, -1, 0, 1, 2, 3, 6] if bidirectional else [-9, -4, -3, -2, -1, 0]
    assert list(map(int, accuracy)) == expected
    assert accuracy.pop(str(offset)) > 0.99
    assert max(accuracy.values()) < 0.025
    assert (run.output_dir / "probe.png").read_bytes().startswith(b"\x89PNG")
    assert evaluate_run(run.output_dir) == run.metrics


def test_the_probe_takes_no_data(tmp_path):
    with pytest.raises(TiltError, match="probe.*data"):
        transfer("random", tmp_path, task="probe", data="ptb")


@pytest.mark.parametrize("task", ["parse", "probe"])
@pytest.mark.parametrize("encoder", ["transformer", "lstm"])
def test_every_target_takes_every_arm(task, encoder, pretrained, treebank, tmp_path):
    source = pretrained(encoder, "mlm").output_dir
    settings = MICRO | {"task": task, "max_steps": 3, "data": treebank if task == "parse" else None}
    arms = {"frozen": {}, "tuned": {"freeze_encoder": False}}
    arms |= {name: {"control": name} for name in ("shuffled", "random", "random_norm", "scratch")}
    bodies = {"source": weights(source)}
    for name, arm in arms.items():
        bodies[name] = weights(transfer(source, tmp_path / name, **settings, **arm).output_dir)

    def differing(first, other):
        names = [name for name in bodies[first] if name.startswith("tilt.encoder.")]
        return sum(not torch.equal(bodies[first][n], bodies[other][n]) for n in names) / len(names)

    assert differing("source", "frozen") == 0
    assert differing("source", "tuned") == differing("random", "scratch") == 1
    assert differing("source", "shuffled") == differing("source", "random") == 1
    assert differing("random", "random_norm") == (2 / 26 if encoder == "transformer" else 2 / 18)
