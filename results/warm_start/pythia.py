"""This script compares a warm start with scratch for Pythia-14M, in a stock `Trainer`.

Run it as `python results/warm_start/pythia.py WIKIPEDIA ARM SEED`. WIKIPEDIA is the folder of
`wikipedia_en_large`, and ARM is warm or scratch. Each run adds a line to `pythia.jsonl`. The
settings of both arms are those that were best on validation in `search/`.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from datasets import load_dataset

from tilt_hf import CopyGainCallback, muon_optimizer, warm_start
from tilt_hf.tasks.count_cache import (
    cache_probabilities,
    fit_mixture_weights,
    mixture_log_probabilities,
)

NAME, STEPS, ROWS, LENGTH = "EleutherAI/pythia-14m", 977, 8, 256
folder, arm, seed = sys.argv[1], sys.argv[2], int(sys.argv[3])
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)


def rows_of(split: str, count: int) -> torch.Tensor:
    """Return up to `count` rows of tokens from the start of a split."""
    ids: list[int] = []
    files = f"{folder}/{split}.jsonl.gz"
    for article in load_dataset("json", data_files=files, split="train", streaming=True):
        ids += [tokenizer.eos_token_id, *tokenizer(article["text"]).input_ids]
        if len(ids) >= count * LENGTH:
            break
    return torch.tensor(ids[: min(count, len(ids) // LENGTH) * LENGTH]).view(-1, LENGTH)


@torch.no_grad()
def scores_of(rows: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return each token's log-probability under the model, and its n-gram cache's probabilities."""
    losses = torch.empty(len(rows), LENGTH - 1)
    for row, row_losses in zip(rows, losses, strict=True):
        logits = model(row[None]).logits[0, :-1]
        row_losses.copy_(torch.nn.functional.cross_entropy(logits, row[1:], reduction="none"))
    cache = np.concatenate([cache_probabilities(row) for row in rows.tolist()])
    return -losses.flatten().double().numpy(), cache


if arm == "warm":
    model = warm_start(NAME, tokenizer, seed=seed)
    optimizer = muon_optimizer(model)
else:
    torch.manual_seed(seed)
    config = transformers.AutoConfig.from_pretrained(NAME, initializer_range=0.04)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    optimizer = muon_optimizer(model, tie_embeddings=True, embedding_epsilon=0.04)

arguments = transformers.TrainingArguments(
    tempfile.gettempdir(),
    max_steps=STEPS,
    per_device_train_batch_size=2,  # On a CPU, this is twice as fast as one batch of 8 rows.
    gradient_accumulation_steps=ROWS // 2,
    lr_scheduler_type="warmup_stable_decay",
    lr_scheduler_kwargs={"num_decay_steps": int(0.4 * STEPS), "decay_type": "linear"},
    warmup_steps=0.03,
    logging_steps=100,
    save_strategy="no",
    bf16=True,
    use_cpu=True,
    seed=seed,
)
trainer = transformers.Trainer(
    model,
    arguments,
    train_dataset=[{"input_ids": row, "labels": row} for row in rows_of("train", STEPS * ROWS)],
    optimizers=(optimizer, None),
    callbacks=[CopyGainCallback(tokenizer)],
)
trainer.train()

model.eval()
validation, test = scores_of(rows_of("valid", 400)), scores_of(rows_of("test", STEPS * ROWS))
with_cache = mixture_log_probabilities(*test, fit_mixture_weights(*validation))
record = {
    "arm": arm,
    "seed": seed,
    "validation_loss": round(-validation[0].mean(), 4),
    "test_loss": round(-test[0].mean(), 4),
    "test_cached_loss": round(-with_cache.mean(), 4),
    "test_tokens": len(with_cache),
    "copy_gains": [round(entry["copy_gain"], 2) for entry in trainer.state.log_history],
}
with Path(__file__).with_suffix(".jsonl").open("a") as file:
    print(json.dumps(record), file=file)
