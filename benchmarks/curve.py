"""Times a learning curve of small runs against a plain `Trainer` script called once for each.

Both train the 2 x 128 BERT in fp32 for five epochs at one rate, with no early stop, validate each
epoch, test the best one and save it. Ours is one new process, so its start-up counts once.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Options, Ratio
from tilt_hf.data.generated.nilm import NilmConfig
from tilt_hf.hub.export import export
from tilt_hf.hub.pull import locate_checkpoint

MODEL, TASK, SIZES = "google/bert_uncased_L-2_H-128_A-2", "palindrome", (10, 20, 40, 80, 160)
CURVE = """
import sys, tilt_hf
for size in {sizes}:
    tilt_hf.transfer(
        sys.argv[1], f"ours/{{size}}", task="classify", data="{task}", train_size=size,
        num_train_epochs=5, learning_rate=2e-4, patience=0, mixed_precision="no", use_cpu=True,
    )
"""


def run(options: Options) -> Iterator[Ratio]:
    """Time each side once, since a learning curve already consists of many runs."""
    model, script = str(locate_checkpoint(MODEL)), str(Path(__file__).with_name("plain_trainer.py"))
    with tempfile.TemporaryDirectory() as folder:

        def seconds(*arguments: str) -> float:
            began = time.perf_counter()
            subprocess.run(
                [sys.executable, *arguments], cwd=folder, check=True, capture_output=True
            )
            return time.perf_counter() - began

        export(NilmConfig.from_name(TASK), Path(folder, "data"))
        ours = seconds("-c", CURVE.format(sizes=SIZES, task=TASK), model)
        # Without -P, the suite `kernels` would hide the package that transformers imports.
        plain = sum(
            seconds("-P", script, model, "data", str(size), f"plain/{size}") for size in SIZES
        )
    work, against = f"learning curve of {len(SIZES)} runs", "a Trainer script for each run"
    yield Ratio(work, against, ours, plain, "seconds", 0.5, lower_is_better=True)
