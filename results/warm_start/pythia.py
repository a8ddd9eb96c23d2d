"""`python results/warm_start/pythia.py WIKIPEDIA ARM`: the README's lines in a stock `Trainer`.

WIKIPEDIA is a folder with train.jsonl.gz and test.jsonl.gz, and ARM is warm or scratch.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from datasets import load_dataset

from tilt_hf import CopyGainCallback, muon_optimizer, warm_start

NAME, SEED, STEPS, ROWS, LENGTH = "EleutherAI/pythia-14m", 0, 977, 8, 256
folder, arm = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)


def rows(split: str, count: int) -> list[dict[str, list[int]]]:
    ids: list[int] = []
    for row in load_dataset("json", data_files=f"{folder}/{split}.jsonl.gz", streaming=True)[
        "train"
    ]:
        ids += [tokenizer.eos_token_id, *tokenizer(row["text"]).input_ids]
        if len(ids) >= count * LENGTH:
            break
    pieces = (ids[start : start + LENGTH] for start in range(0, count * LENGTH, LENGTH))
    return [{"input_ids": piece, "labels": piece} for piece in pieces]


if arm == "warm":
    model = warm_start(NAME, tokenizer, seed=SEED)
    optimizer = muon_optimizer(model)
else:  # with the scales and the rate that were tuned for a Llama of this width
    torch.manual_seed(SEED)
    config = transformers.AutoConfig.from_pretrained(NAME, initializer_range=0.04)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    optimizer = muon_optimizer(model, 8e-3)
arguments = transformers.TrainingArguments(
    tempfile.gettempdir(),
    max_steps=STEPS,
    per_device_train_batch_size=ROWS,
    lr_scheduler_type="warmup_stable_decay",
    lr_scheduler_kwargs={"num_decay_steps": int(0.4 * STEPS), "decay_type": "linear"},
    warmup_steps=0.03,
    logging_steps=100,
    save_strategy="no",
    bf16=True,
    use_cpu=True,
)
callback = CopyGainCallback(tokenizer)
trainer = transformers.Trainer(
    model,
    arguments,
    train_dataset=rows("train", STEPS * ROWS),
    optimizers=(optimizer, None),
    callbacks=[callback],
)
trainer.train()
loss = trainer.evaluate(rows("test", 400))["eval_loss"]
found = {
    "test_loss": round(loss, 3),
    "copy_gain": round(trainer.state.log_history[-1]["copy_gain"], 2),
}
Path(__file__).with_name(f"pythia_{arm}.json").write_text(json.dumps(found) + "\n")
