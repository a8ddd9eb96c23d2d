"""What each rank of a test's launch runs: the calls in a JSON file, one after another."""

import json
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, EarlyStoppingCallback

import tilt_hf
from tests.helpers import MICRO, MICRO_PRETRAIN, prefetching
from tilt_hf.runs import Checkpoints

COMMIT = Checkpoints.commit


def best_token(logits, labels):
    return logits.argmax(-1)


def count_targets(prediction):
    return {"targets": int((prediction.label_ids != -100).sum())}


@prefetching()
def train_on_objects(root, **settings):
    """Pretrain on a dataset, and transfer the loaded model with a callback that ends the run."""
    rows = tilt_hf.load_artlang("dyck", vocab_size=20, num_sentences=200, num_held_out=31)
    shape = {name: value for name, value in MICRO_PRETRAIN.items() if name != "vocab_size"}
    tilt_hf.pretrain(rows, f"{root}/source", **shape | settings)
    tilt_hf.transfer(
        AutoModelForCausalLM.from_pretrained(f"{root}/source"),
        f"{root}/target",
        data=tilt_hf.load_artlang("markov", vocab_size=20, num_sentences=200, num_held_out=31),
        callbacks=[EarlyStoppingCallback(early_stopping_patience=2, early_stopping_threshold=100)],
        compute_metrics=count_targets,
        preprocess_logits_for_metrics=best_token,
        **MICRO | settings | {"eval_steps": 2, "dropout": 0, "patience": 0},
    )


def call(kind, stop_after, settings):
    def commit_then_stop(self, folder, step):
        COMMIT(self, folder, step)
        if step == stop_after:
            raise tilt_hf.TiltError("stopped")  # which reaches every rank

    Checkpoints.commit = commit_then_stop
    if kind == "objects":
        train_on_objects(**settings)
    elif stop_after is None:
        getattr(tilt_hf, kind)(**settings)
    else:
        with pytest.raises(tilt_hf.TiltError, match="stopped"):
            getattr(tilt_hf, kind)(**settings)


if __name__ == "__main__":
    for arguments in json.loads(Path(sys.argv[1]).read_text()):
        print("calling", arguments, flush=True)
        call(*arguments)
