"""Each head and architecture trains in each precision as it does in fp32 on the CPU.

Each run is interrupted once and resumed, and some transfers try two learning rates. If
TILT_HF_REHEARSAL is set, they run on the emulated device. That is slow, so there they use fewer
models and resume only in fp16.
"""

import json
import random
import tempfile
import unittest
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoConfig

import tilt_hf
from tests.gpu import IS_REHEARSAL
from tests.gpu.tools import (
    losses,
    needs_a_device,
    needs_cuda,
    stopped_at_a_checkpoint,
    without_the_second_device,
)
from tests.stock_models import save_stock_model
from tests.text_tools import save_decoder, texts, write_documents

TOLERANCES = {"no": 5e-3, "bf16": 0.05, "fp16": 0.1}
SHORT = {"preset": "tiny", "max_steps": 6, "batch_size": 8, "dropout": 0.0, "quiet": True}
SHORT |= {"logging_steps": 1, "save_steps": 3, "adam_epsilon": 1e-4}
SOURCE = {"vocab_size": 20, "lengths": "4-8", "validation_sentences": 20}
SHAPE = {"hidden_size": 16, "num_hidden_layers": 1}


class Runs:
    def setUp(self):
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        generator = random.Random(0)
        rows = [generator.choices("0123456", k=generator.randint(3, 8)) for _ in range(80)]
        trees = (
            "".join(
                f"{i + 1}\t{w}\t_\tX\t_\t_\t{i}\t{'dep' if i else 'root'}\t_\t_\n"
                for i, w in enumerate(row)
            )
            for row in rows
        )
        files = {
            "lm": ("text.txt", "\n".join(map(" ".join, rows))),
            "classify": (
                "table.csv",
                "text,label\n" + "\n".join(f"{' '.join(r)},{r[0] < '3'}" for r in rows),
            ),
            "parse": ("trees.conllu", "\n".join(trees)),
        }
        self.data = {task: self.root / name for task, (name, _) in files.items()}
        for name, text in files.values():
            (self.root / name).write_text(text)

    def compare(self, command, start, **settings):
        """Compare each precision's losses with the CPU's, and return the CPU's run."""
        folder = Path(tempfile.mkdtemp(dir=self.root))

        def run(name, **more):
            return command(start, folder / name, **SHORT | settings | more)

        with without_the_second_device():
            expected = run("cpu", use_cpu=True, mixed_precision="no")
        for precision, tolerance in TOLERANCES.items():
            with self.subTest(precision, **settings):
                if precision == "fp16" or not IS_REHEARSAL:
                    with stopped_at_a_checkpoint():
                        run(precision, mixed_precision=precision)
                    assert list((folder / precision).rglob("checkpoint-3"))
                actual = run(precision, mixed_precision=precision)
                assert actual.results["environment"]["device"] != "cpu"
                torch.testing.assert_close(losses(actual), losses(expected), rtol=tolerance, atol=0)
        return expected

    def both_loops(self, tasks, **settings):
        run = self.compare(tilt_hf.pretrain, "zipf", **SOURCE, **settings)
        for task, tried in zip(tasks, ([1e-4, 2e-4], [1e-4]), strict=False):
            rates = {"learning_rates": tried, "data": self.data.get(task)}
            self.compare(tilt_hf.transfer, run, task=task, **rates)

    def stock(self, kind):
        return {"architecture": save_stock_model(kind, self.root / kind), "word_tokenizer": True}


@needs_a_device
class OurEncoders(Runs, unittest.TestCase):
    def test_the_causal_transformer(self):
        self.both_loops(["lm", "probe"], **SHAPE)

    def test_the_masked_transformer(self):
        self.both_loops(["parse", "classify"], objective="mlm", **SHAPE)

    def test_the_causal_lstm(self):
        self.both_loops(["lm", "probe"], encoder="lstm", **SHAPE)

    def test_the_masked_lstm(self):
        self.both_loops(["parse", "classify"], encoder="lstm", objective="mlm", **SHAPE)

    def test_batches_from_a_forked_process(self):
        """With two threads, a run on a GPU forks to prepare its batches."""
        self.addCleanup(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(2)
        self.both_loops(["lm"], **SHAPE)


@needs_a_device
class OtherArchitectures(Runs, unittest.TestCase):
    def test_elmo(self):
        self.both_loops(["classify"], architecture="elmo", hidden_size=16)

    def test_gpt_neox(self):
        self.both_loops(["lm", "classify"], **self.stock("gpt_neox"))

    @needs_cuda
    def test_gpt2(self):
        self.both_loops(["lm", "classify"], **self.stock("gpt2"))

    @needs_cuda
    def test_llama(self):
        self.both_loops(["lm", "classify"], **self.stock("llama"))

    def test_muon_a_curriculum_and_lora(self):
        stock = self.stock("llama")
        run = self.compare(tilt_hf.pretrain, "copying", optimizer="muon", **stock)
        if not find_spec("peft"):
            self.skipTest("needs peft for its last part")
        adapter = {"lora": True, "learning_rate": 1e-3, "data": self.data["classify"]}
        self.compare(tilt_hf.transfer, run, task="classify", **adapter)

    def test_bert(self):
        self.both_loops(["classify"], **self.stock("bert"))

    @needs_cuda
    def test_roberta(self):
        self.both_loops(["classify"], **self.stock("roberta"))

    def test_auto_finds_a_precision_for_deberta(self):
        run = tilt_hf.pretrain(
            "zipf", self.root / "run", **SHORT, **SOURCE, **self.stock("deberta")
        )
        assert losses(run).isfinite().all()


@needs_a_device
class WarmStartAndScores(Runs, unittest.TestCase):
    def compare_scores(self, model, *data, **settings):
        with (
            mock.patch("tilt_hf.training.evaluating.usable_gpus", return_value=0),
            mock.patch("tilt_hf.training.bodies.loading.usable_gpus", return_value=0),
        ):
            expected = tilt_hf.evaluate_run(model, *data, **settings)
        actual = tilt_hf.evaluate_run(model, *data, **settings)
        names = [name for name, value in expected.items() if isinstance(value, float)]
        assert names
        with self.subTest(**settings):
            scores = ({name: metrics[name] for name in names} for metrics in (actual, expected))
            torch.testing.assert_close(*scores, rtol=2e-3, atol=1e-4)

    def test_a_grown_model_trains_on_packed_text(self):
        for name, width in (("small", 16), ("large", 32)):
            sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2}
            config = AutoConfig.for_model("llama", num_attention_heads=width // 8, **sizes)
            config.save_pretrained(self.root / name)
        brief = {"architecture": self.root / "small", "max_steps": 4, "quiet": True}
        lessons = tilt_hf.pretrain("copying", self.root / "lessons", max_length=40, **brief)
        text = {"data": write_documents(self.root / "text.jsonl", texts(40)), "pack_length": 32}
        text |= {"tokenizer": "bpe", "vocab_size": 280, "count_cache": True}
        run = self.compare(tilt_hf.transfer, lessons, grow_into=self.root / "large", **text)
        self.compare_scores(run)

    def test_scores_of_a_hub_decoder(self):
        model = save_decoder("llama", self.root / "llama", 256)
        sentences = texts(20)
        pairs = ({"sentence_good": s, "sentence_bad": f"yes {s} no"} for s in sentences)
        (self.root / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
        self.compare_scores(model, self.data["lm"], task="lm")
        self.compare_scores(model, self.root / "pairs.jsonl", task="pairs")
        self.compare_scores(model, self.data["classify"], task="prompt", shots=2)
        self.compare_scores(model, task="retrieval", num_examples=4)

    def test_scores_of_our_runs(self):
        brief = SHORT | SHAPE | SOURCE
        causal = tilt_hf.pretrain("dyck", self.root / "causal", **brief)
        self.compare_scores(causal)
        for task in ("lm", "pairs"):
            self.compare_scores(causal, "dyck", task=task, num_examples=20)
        parser = {"task": "parse", "data": self.data["parse"]}
        self.compare_scores(tilt_hf.transfer("scratch", self.root / "parser", **SHORT | parser))
