"""A training step does nothing that would stall a GPU, as far as a CPU can show it."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import MICRO_PRETRAIN, python
from tilt_hf import pretrain
from tilt_hf.models.loss import _Chunks
from tilt_hf.training.pretrain.loop import PretrainingLoop

# On a GPU, each of these makes the host wait for the device.
WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "is_nonzero", "equal", "_unique2"}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        is_masked = name.startswith("index") and isinstance(args[1], list | tuple)
        if is_masked and any(index is not None and index.dtype == torch.bool for index in args[1]):
            name = "nonzero"
        self.names.add(name)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("encoder", ["transformer", "lstm"])
@pytest.mark.parametrize("objective", ["clm", "mlm"])
def test_a_step_reads_nothing_back(encoder, objective, tmp_path, monkeypatch):
    seen = Operations()
    step = PretrainingLoop.step
    build = _Chunks.__init__

    def watched(loop, update):
        with seen:
            step(loop, update)

    def as_on_a_gpu(chunks, *tensors):
        build(chunks, *tensors)
        chunks.is_cpu = False  # On a CPU the loss reads its own result, which costs no wait there.

    monkeypatch.setattr(PretrainingLoop, "step", watched)
    monkeypatch.setattr(_Chunks, "__init__", as_on_a_gpu)
    settings = MICRO_PRETRAIN | {"max_steps": 2, "gradient_accumulation_steps": 2, "dropout": 0.1}
    pretrain(output_dir=tmp_path, encoder=encoder, objective=objective, **settings)
    assert "_fused_adamw_" in seen.names
    assert not seen.names & WAITS
    with seen:
        torch.ones(2)[torch.ones(2) > 0].sum().item()
    assert {"nonzero", "_local_scalar_dense"} <= seen.names


def test_pretraining_needs_only_what_a_bare_gpu_image_has(tmp_path):
    code = """
import json, sys
absent = ("datasets", "evaluate", "deepspeed", "pandas", "matplotlib", "pooch")
absent += ("scipy", "sklearn")
sys.modules.update(dict.fromkeys(absent))
import tilt_hf
tilt_hf.transplant
print(json.dumps(tilt_hf.pretrain(**json.loads(sys.argv[1])).results["compute"]["steps"]))
"""
    assert python(code, json.dumps(MICRO_PRETRAIN | {"output_dir": str(tmp_path)}), cold=True) == 12
