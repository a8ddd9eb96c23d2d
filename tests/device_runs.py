"""The runs of `test_second_device.py`. They need a process of their own."""

import json
import random
from unittest import mock

from tests import second_device  # isort: skip

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilt_hf
from tests.gpu.test_runs import SHAPE, SHORT, SOURCE, OtherArchitectures
from tilt_hf.adapters.base import ModelAdapter
from tilt_hf.models.loss import summed_loss
from tilt_hf.tasks.retrieval import copy_losses, repeated_rows

STEPS = SHORT | {"max_steps": 4, "logging_steps": 50, "save_steps": 50, "eval_steps": 50}
STEPS |= {"mixed_precision": "bf16", "dropout": 0.1}


def costs(files):
    masked = SHAPE | {"objective": "mlm"}
    for name, model, tasks in (
        ("transformer", SHAPE, {"lm": {}, "probe": {}}),
        ("masked", masked, {"parse": {}, "classify": {}}),
        ("lstm", masked | {"encoder": "lstm"}, {"parse": {}}),
        ("elmo", {"architecture": "elmo", "hidden_size": 16}, {"classify": {}}),
        ("llama", files.stock("llama"), {"lm": {}, "classify": {"lora": True}}),
    ):
        run = tilt_hf.pretrain("zipf", files.root / f"{name} run", **STEPS | SOURCE | model)
        yield name, second_device.last_step()
        for task, own in tasks.items():
            own |= {"task": task, "data": files.data.get(task), "learning_rate": 1e-4}
            tilt_hf.transfer(run, files.root / f"{name} {task}", **STEPS | own)
            yield f"{name} {task}", second_device.last_step()


def shapes(files):
    """Those of 24 steps on sentences of many lengths, which would otherwise all differ."""
    steps = STEPS | {"max_steps": 24, "batch_size": 4, "mixed_precision": "no"}
    text, table = files.root / "long.txt", files.root / "long.csv"
    draw = random.Random(0)
    rows = [" ".join(draw.choices("0123456", k=draw.randint(2, 28))) for _ in range(80)]
    text.write_text("\n".join(rows))
    table.write_text("text,label\n" + "\n".join(f"{row},{row[0] < '3'}" for row in rows))
    for name, model, task, data in (
        ("transformer", SHAPE, "lm", text),
        ("lstm", SHAPE | {"encoder": "lstm", "objective": "mlm"}, "classify", table),
        ("gpt_neox", files.stock("gpt_neox"), "classify", table),
    ):
        source = SOURCE | model | {"lengths": "4-28"}
        run = tilt_hf.pretrain("zipf", files.root / f"{name} shapes", **steps | source)
        yield name, second_device.last_step()[2]
        own = {"task": task, "data": data, "learning_rate": 1e-4}
        tilt_hf.transfer(run, files.root / f"{name} more shapes", **steps | own)
        yield f"{name} {task}", second_device.last_step()[2]


def fp16_error():
    """Of the output layer's gradient, which adds up to far more than fp16 can hold."""
    torch.manual_seed(0)
    inputs = (100 + torch.randn(4000, 8), torch.randn(5, 8) / 1000, torch.zeros(5))
    gradients = []
    for device in (second_device.DEVICE, second_device.CPU):
        hidden, weight, bias = (part.to(device).detach().requires_grad_() for part in inputs)
        with torch.autocast(second_device.NAME, torch.float16):
            summed_loss(hidden, weight, bias, torch.zeros(4000, dtype=int).to(device)).backward()
        gradients.append(weight.grad.cpu())
    assert gradients[1].abs().max() > 2**17
    return float((gradients[0] / gradients[1] - 1).abs().max())


def skipped(folder):
    loss = ModelAdapter.lm_loss
    with (
        mock.patch.object(ModelAdapter, "lm_loss", lambda *given: 1e6 * loss(*given)),
        pytest.raises(tilt_hf.TiltError) as error,
    ):
        tilt_hf.pretrain("zipf", folder, **STEPS | SOURCE | SHAPE | {"mixed_precision": "fp16"})
    return str(error.value)


def main():
    files = OtherArchitectures()
    files.setUp()
    found = dict(costs(files)) | {"fp16 error": fp16_error(), "skipped": skipped(files.root / "a")}
    second_device.last_step()
    found["shapes"] = dict(shapes(files))
    model = AutoModelForCausalLM.from_pretrained(files.root / "llama run")
    rows = repeated_rows(AutoTokenizer.from_pretrained(files.root / "llama run"), 2)
    found["copy losses"] = [
        copy_losses(model.to(device), rows).ravel().tolist()
        for device in (second_device.DEVICE, second_device.CPU)
    ]
    files.doCleanups()
    print(json.dumps(found))
