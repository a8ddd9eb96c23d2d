"""These tests check the loss, the precisions, synchronisation, compiling and a study on a GPU."""

import copy
import subprocess
import sys
import tempfile
import unittest
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

import tilt_hf
from tests.gpu import DEVICE, IS_REHEARSAL
from tests.gpu.tools import (
    losses,
    needs_a_device,
    needs_cuda,
    stopped_at_a_checkpoint,
    without_the_second_device,
)
from tests.oracles.models import plain_loss
from tilt_hf.data.batches import causal_batch
from tilt_hf.synthetic.registry import get_language
from tilt_hf.training.pretrain.loop import PretrainingLoop

ROOT = Path(__file__).parents[2]
KINDS = list(product(("transformer", "lstm"), ("clm", "mlm")))
SETTINGS = {
    **{"preset": "tiny", "max_steps": 20, "validation_sentences": 200, "quiet": True},
    **{"logging_steps": 1, "save_steps": 10, "adam_epsilon": 1e-4, "mixed_precision": "no"},
}
if IS_REHEARSAL:  # The emulated device is slow.
    SETTINGS |= {"max_steps": 6, "save_steps": 3, "batch_size": 8, "validation_sentences": 20}


@needs_a_device
class OnAGpu(unittest.TestCase):
    def folder(self):
        return Path(self.enterContext(tempfile.TemporaryDirectory()))

    def pretrain(self, folder=None, **changes):
        with without_the_second_device() if "use_cpu" in changes else nullcontext():
            run = tilt_hf.pretrain(output_dir=folder or self.folder(), **SETTINGS | changes)
        assert (run.results["environment"]["device"] == "cpu") == ("use_cpu" in changes)
        return run.output_dir

    def test_the_loss_and_gradients_are_the_plain_ones(self):
        batch = causal_batch(get_language("zipf", vocab_size=95).sentences("train", 0, 9).ids)
        for encoder in ("transformer", "lstm"):
            config = tilt_hf.TiltConfig(encoder=encoder, vocab_size=100, dropout=0.0)
            plain = tilt_hf.TiltForCausalLM(config).train()
            fast = copy.deepcopy(plain).to(DEVICE)
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                loss = fast(**{name: table.to(DEVICE) for name, table in batch.items()}).loss
                loss.backward()
            expected = plain_loss(plain, batch)
            expected.backward()
            torch.testing.assert_close(loss.cpu(), expected, rtol=1e-4, atol=0)
            for parameter, other in zip(fast.parameters(), plain.parameters(), strict=True):
                torch.testing.assert_close(parameter.grad.cpu(), other.grad, rtol=1e-3, atol=1e-4)

    def test_each_precision_follows_the_cpu(self):
        for encoder, objective in KINDS[:1] if IS_REHEARSAL else KINDS:
            kind = {"encoder": encoder, "objective": objective}
            expected = losses(self.pretrain(use_cpu=True, **kind))
            for precision, tolerance in (("no", 2e-3), ("bf16", 0.02), ("fp16", 0.05)):
                with self.subTest(precision, **kind):
                    actual = losses(self.pretrain(mixed_precision=precision, **kind))
                    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0)

    @needs_cuda
    def test_a_step_never_waits_for_the_device(self):
        step = PretrainingLoop.step

        def strict(loop, update):
            torch.cuda.set_sync_debug_mode("error" if loop.state["step"] > 1 else "default")
            try:
                step(loop, update)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        for encoder, objective in KINDS:
            with (
                self.subTest(encoder, objective=objective),
                mock.patch.object(PretrainingLoop, "step", strict),
            ):
                folder = self.pretrain(encoder=encoder, objective=objective, mixed_precision="bf16")
                assert len(losses(folder)) == 20

    def test_a_run_resumes_on_the_cpu(self):
        folder = self.folder()
        with stopped_at_a_checkpoint():
            self.pretrain(folder)
        resumed = losses(self.pretrain(folder, use_cpu=True))
        torch.testing.assert_close(resumed, losses(self.pretrain()), rtol=2e-3, atol=0)

    def compare_compiled(self, **settings):
        compiled = losses(self.pretrain(torch_compile=True, **settings))
        torch.testing.assert_close(compiled, losses(self.pretrain()), rtol=2e-3, atol=0)

    @needs_cuda
    def test_a_compiled_body_follows_the_plain_one_under_cuda_graphs(self):
        self.compare_compiled()

    @needs_cuda
    def test_a_compiled_body_follows_the_plain_one_as_gradients_accumulate(self):
        self.compare_compiled(gradient_accumulation_steps=2)

    @needs_cuda
    def test_a_study_shares_the_card_among_workers(self):
        described = {"preset": "tiny", "sources": ["zipf"], "seeds": 2, "max_steps": 20}
        study = tilt_hf.Study(described, self.folder())
        assert study.run(quiet=True) == {"done": 4, "running": 0, "failed": 0, "left": 0}
        records = study._folder.records(study.runs()).values()
        assert all(record["results"]["environment"]["device"] != "cpu" for record in records)

    def test_new_embeddings_learn_under_a_frozen_lstm(self):
        """cuDNN refuses a backward pass through an LSTM in eval mode."""
        model = tilt_hf.transplant(self.pretrain(encoder="lstm"), vocab_size=50).to(DEVICE).train()
        model.tilt.encoder.requires_grad_(False).eval()
        ids = torch.randint(5, 50, (4, 9), device=DEVICE)
        model(ids, labels=ids).loss.backward()
        assert model.get_input_embeddings().weight.grad.any()

    @unittest.skipUnless(torch.cuda.device_count() > 1, "needs two GPUs")
    def test_two_gpus_match_one(self):
        folder = self.folder()
        launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=2"]
        launch += ["--config_file=training_scripts/accelerate/several_gpus.yaml", "-m", "tilt_hf"]
        flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
        subprocess.run(
            [*launch, "pretrain", f"--output_dir={folder}", *flags], cwd=ROOT, check=True
        )
        two_processes, one_process = (
            load_file(run / "model.safetensors") for run in (folder, self.pretrain())
        )
        torch.testing.assert_close(two_processes, one_process, rtol=0, atol=1e-3)
