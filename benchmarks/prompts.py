"""Times 16-shot prompts with many classes against lm-evaluation-harness if it is installed.

The model is a small Llama with random weights and GPT-2's tokenizer. Both sides load it, tokenize
and score every class of every row.
"""

import importlib.util
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.measure import Options, Ratio, rates
from tilt_hf import evaluate_run
from tilt_hf.tokens import ANSWER, BETWEEN_SHOTS

MODEL = "openai-community/gpt2"  # for its tokenizer
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
ROWS, CLASSES, SHOTS = 40, 20, 16


def run(options: Options) -> Iterator[Ratio]:
    if not importlib.util.find_spec("lm_eval"):
        print("Skipped: prompts needs lm-eval.", file=sys.stderr)
        return
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    numbers = np.random.default_rng(0).integers(100, size=(ROWS, 8))
    rows = [(" ".join(map(str, row)), f"class {n % CLASSES}") for n, row in enumerate(numbers)]
    shots = "".join(f"{text}{ANSWER} {label}{BETWEEN_SHOTS}" for text, label in rows[:SHOTS])
    requests = [
        Instance("loglikelihood", {}, (f"{shots}{text}{ANSWER}", f" class {number}"), 0)
        for text, _ in rows
        for number in range(CLASSES)
    ]
    with tempfile.TemporaryDirectory() as folder:
        tokenizer, table = AutoTokenizer.from_pretrained(MODEL), Path(folder, "rows.csv")
        config = LlamaConfig(**SHAPE, num_attention_heads=2, vocab_size=len(tokenizer))
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        table.write_text("\n".join(map(",".join, [("text", "label"), *rows])))

        def ours(_: int) -> int:
            return evaluate_run(folder, table, task="prompt", shots=SHOTS)["test_examples"]

        def theirs(_: int) -> int:
            model = HFLM(folder, device="cpu", batch_size=4)
            return len(model.loglikelihood(requests, disable_tqdm=True)) // CLASSES

        speed = rates(options.rounds, ours=ours, theirs=theirs)
    work = f"{SHOTS}-shot prompts with {CLASSES} classes"
    yield Ratio(work, "lm-evaluation-harness", *speed.values(), "rows/s", 3)
