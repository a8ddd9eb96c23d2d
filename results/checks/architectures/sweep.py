"""Take a tiny model of every causal and masked type through pretrain, transplant and transfer.

`python results/checks/architectures/sweep.py [TYPE ...]` adds what `outcomes.json` lacks.
"""

import json
import multiprocessing
import os
import resource
import sys
import tempfile
import traceback
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import transformers
from transformers.models.auto import modeling_auto

import tilt_hf
from tilt_hf import TiltError, pretrain, transfer, transplant
from tilt_hf.adapters import language_model_of

OUTCOMES = Path(__file__).with_name("outcomes.json")
SHORT = {"preset": "tiny", "max_steps": 2, "batch_size": 4, "quiet": True}


def take_through(kind: str, folder: Path, layers: int = 2) -> None:
    """Raises `TiltError` where the product refuses."""
    config = transformers.AutoConfig.for_model(kind)
    config.save_pretrained(folder / "config")
    text = (
        language_model_of(config).to_dict().keys() | language_model_of(config).attribute_map.keys()
    )
    shape = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": layers}
    shape = {name: size for name, size in shape.items() if name in text}
    source = {"vocab_size": 20, "lengths": "4-8", "validation_sentences": 8, "word_tokenizer": True}
    run = pretrain(
        "zipf", folder / "run", architecture=folder / "config", **shape, **source, **SHORT
    )
    ids = transformers.AutoTokenizer.from_pretrained(run.output_dir, trust_remote_code=False)("3 1")
    assert ids.input_ids[:3] == [2, 8, 6], ids
    lines = [f"{n % 7} {n % 5} {n % 3} {n % 11}" for n in range(60)]
    if run.results["settings"]["objective"] == "clm":
        transplant(run, vocab_size=50)
        data, task = folder / "text.txt", "lm"
        data.write_text("\n".join(lines))
    else:
        transplant(run, vocab_size=50, task="classify")
        data, task = folder / "table.csv", "classify"
        data.write_text("text,label\n" + "\n".join(f"{x},{x[0] < '3'}" for x in lines))
    result = transfer(run, folder / "target", task=task, data=data, learning_rate=1e-3, **SHORT)
    again = tilt_hf.evaluate_run(result)
    name = "test_loss" if task == "lm" else "test_accuracy"
    is_noted = "as it loads them" in str(result.results["notes"])
    assert is_noted or abs(again[name] - result.metrics[name]) < 1e-4, (again, result.metrics)


def outcome(kind: str) -> tuple[str, str]:
    resource.setrlimit(resource.RLIMIT_DATA, (2**33, 2**33))
    try:
        transformers.AutoConfig.for_model(kind)
    except Exception:
        return kind, "untested: transformers has no default config for it"
    found = ""
    for layers in (2, 4, 8):
        with tempfile.TemporaryDirectory() as folder:
            try:
                take_through(kind, Path(folder), layers)
                return kind, "works"
            except TiltError as error:
                found = f"refused: {error}".replace(folder, "")
            except Exception:
                return kind, f"traceback: {traceback.format_exc(-3)}"
        if "more layers" not in found:
            break
    return kind, found


def main() -> None:
    kinds = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    }
    done = json.loads(OUTCOMES.read_text())["outcomes"] if OUTCOMES.is_file() else {}
    with tempfile.TemporaryDirectory() as folder:  # so that no child pays for the imports
        take_through("llama", Path(folder))
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        for kind, found in pool.imap_unordered(
            outcome, sys.argv[1:] or sorted(kinds - done.keys())
        ):
            done[kind] = found
            record = {
                "transformers": transformers.__version__,
                "outcomes": dict(sorted(done.items())),
            }
            OUTCOMES.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
