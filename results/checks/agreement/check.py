"""`python results/checks/agreement/check.py DATA [PART ...]` compares our scores with others'.

DATA holds `blimp/` and `zorro/`, with their published scores. It writes `agreement.json`.
"""

import json
import sys
import time
from pathlib import Path

import pandas as pd
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from tilt_hf import evaluate_run
from tilt_hf.adapters import adapter_for
from tilt_hf.data.files.resolve import DataSource, ReadOptions
from tilt_hf.data.pairs import Pair, read_pairs
from tilt_hf.tasks.pairs import MinimalPairs
from tilt_hf.training.bodies.loading import Checkpoint, load_language_model

GPT2, ROBERTA = "openai-community/gpt2", "FacebookAI/roberta-base"
PARADIGMS = ("adjunct_island", "causative", "npi_present_1")


def scored(name: str, pairs: list[Pair]) -> tuple[pd.DataFrame, float]:
    """Each pair's record, and the seconds that tokenising and scoring took."""
    checkpoint = Checkpoint.open(name)
    model, tokenizer = load_language_model(checkpoint.folder), checkpoint.tokenizer()
    began = time.process_time()
    dataset, adapter = DataSource("pairs", ReadOptions()), adapter_for(model.config)
    records = MinimalPairs(dataset, pairs, tokenizer, adapter, False).records(model, "test")
    return pd.DataFrame(records), time.process_time() - began


def pairs_of(data: Path, paradigm: str) -> list[Pair]:
    return read_pairs(str(data / f"blimp/{paradigm}.jsonl.gz"), ReadOptions())[1]


def gpt2(data: Path) -> dict[str, object]:
    theirs = pd.read_csv(data / "blimp/lm_eval_gpt2.csv").query("leading_space == 0")
    rows = theirs[["paradigm", "sentence_good", "sentence_bad"]].to_numpy().tolist()
    ours = scored(GPT2, [Pair(*row) for row in rows])[0]
    gaps = ours[["good", "bad"]].to_numpy() - theirs[["logp_good", "logp_bad"]].to_numpy()
    same = (ours["outcome"] == "right").to_numpy() == (theirs["logp_good"] > theirs["logp_bad"])
    return {"sentences": gaps.size, "largest_gap": abs(gaps).max(), "same_choice": same.mean()}


def roberta(data: Path) -> dict[str, object]:
    published = pd.read_csv(data / "blimp/published/unmasked_blimp.csv")
    published = published.query("path == 'roberta-base' and scoring_method == 'mlm'").iloc[0]
    found = {}
    for name in PARADIGMS:
        scores = evaluate_run(ROBERTA, data / f"blimp/{name}.jsonl.gz", task="pairs")
        found[name] = {
            "ours": scores["test_accuracy"],
            "published": round(published[name] / 100, 3),
        }
    return found


def speed(data: Path) -> dict[str, object]:
    """Processor seconds on one thread, for the first 100 pairs of each paradigm."""
    pairs = [pair for name in PARADIGMS for pair in pairs_of(data, name)[:100]]
    requests = [Instance("loglikelihood", {}, ("", text), 0) for pair in pairs for text in pair[1:]]
    theirs = {}
    for size in (16, 64, 128):
        harness = HFLM(GPT2, device="cpu", dtype="float32", batch_size=size)
        began = time.process_time()
        harness.loglikelihood(requests, disable_tqdm=True)
        theirs[size] = time.process_time() - began
    ours = scored(GPT2, pairs)[1]
    return {
        "pairs": len(pairs),
        "ours": ours,
        "harness": theirs,
        "ratio": min(theirs.values()) / ours,
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    path = Path(__file__).with_name("agreement.json")
    for part in sys.argv[2:] or ["gpt2", "roberta", "speed"]:
        outcome = globals()[part](Path(sys.argv[1]))
        found = json.loads(path.read_text()) if path.is_file() else {}
        path.write_text(json.dumps(found | {part: outcome}, indent=1) + "\n")
