"""`python results/agreement/check.py DATA [PART ...]` compares our scores with others'.

DATA holds `blimp/` and `zorro/`, with their published scores. It writes `agreement.json`.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from scipy.stats import binomtest
from transformers import AutoModelForMaskedLM, AutoTokenizer

from tilt_hf import evaluate_run
from tilt_hf.data.files.pairs import Pair, read_pairs
from tilt_hf.families import family_of
from tilt_hf.tasks.pairs import MinimalPairs
from tilt_hf.training.bodies.loading import Checkpoint, load_language_model

GPT2, ROBERTA = "openai-community/gpt2", "FacebookAI/roberta-base"
PARADIGMS = ("adjunct_island", "causative", "npi_present_1")


def scored(name: str, pairs: list[Pair]) -> tuple[pd.DataFrame, float]:
    """Each pair's record, and the seconds that tokenising and scoring took."""
    checkpoint = Checkpoint.open(name)
    model, tokenizer = load_language_model(checkpoint.folder), checkpoint.tokenizer()
    began = time.process_time()
    records = MinimalPairs("pairs", pairs, tokenizer, family_of(model.config)).records(
        model, "test"
    )
    return pd.DataFrame(records), time.process_time() - began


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
    found, folder = {}, tempfile.TemporaryDirectory()
    for kind in (AutoModelForMaskedLM, AutoTokenizer):
        kind.from_pretrained(ROBERTA).save_pretrained(folder.name)
    for name in PARADIGMS:
        file = str(data / f"blimp/{name}.jsonl.gz")
        accuracy = evaluate_run(folder.name, file, task="pairs", num_examples=200)["test_accuracy"]
        low, high = binomtest(round(200 * accuracy), 200).proportion_ci(method="wilson")
        found[name] = {
            "ours": accuracy,
            "interval": [low, high],
            "published": published[name] / 100,
        }
    return found


def speed(data: Path) -> dict[str, object]:
    """Processor seconds on one thread, for the first 100 pairs of each paradigm."""
    files = (str(data / f"blimp/{name}.jsonl.gz") for name in PARADIGMS)
    pairs = [pair for file in files for pair in read_pairs(file, None)[1][:100]]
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
