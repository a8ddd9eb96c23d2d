"""`python results/warm_start/prose.py NOVELS LESSONS [ARM ...]`: keeping the lessons on prose.

NOVELS is JSON Lines, whose last row is for validation. LESSONS is a run of `copying` on ./llama.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from datasets import load_dataset
from tokenizers import ByteLevelBPETokenizer

from tilt_hf import muon_optimizer, warm_start
from tilt_hf.adapters import Capabilities, adapter_for
from tilt_hf.tasks.retrieval import copy_gain, repeated_rows
from tilt_hf.training.engine.kernels import fast_kernels, prepare_process
from tilt_hf.training.engine.optimization import LearningRateSchedule

HERE, STEPS, LENGTH = Path(__file__).parent, 600, 256
ARMS = ("scratch", "warm start", "lesson rows", "few lesson rows", "slow attention")
*novels, held_out = load_dataset("json", data_files=sys.argv[1], split="train")["text"]
bpe = ByteLevelBPETokenizer()
bpe.train_from_iterator(novels, 4096, special_tokens=["<end>"], show_progress=False)
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<end>")
train, validation = (
    torch.tensor(tokenizer(text).input_ids).unfold(0, LENGTH, LENGTH)
    for text in ("\n".join(novels), held_out)
)
config = transformers.AutoConfig.from_pretrained(HERE / "llama", initializer_range=0.04)


def lesson_row() -> tuple[torch.Tensor, torch.Tensor]:
    """Random tokens of the text, repeated. Only the repeats are targets."""
    run = train.flatten()[torch.randint(train.numel(), (int(torch.randint(16, 128, ())),))]
    ids = run.repeat(LENGTH // len(run) + 1)[:LENGTH]
    return ids[None], ids.where(torch.arange(LENGTH) > len(run), -100)[None]


def trained(arm: str) -> dict[str, float]:
    torch.manual_seed(0)
    order = torch.cat([torch.randperm(len(train)) for _ in range(1 + 8 * STEPS // len(train))])
    if arm == "scratch":
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.get_input_embeddings().weight.data.normal_(std=0.05)
    else:
        model = warm_start(config, tokenizer, lessons=sys.argv[2])
    optimizer, adapter = (
        muon_optimizer(model, 8e-3 if arm == "scratch" else None),
        adapter_for(config),
    )
    adapter = adapter_for(adapter.config, Capabilities(has_plain_head=True))
    if arm == "slow attention":
        slow = {id(p) for name, p in model.named_parameters() if "self_attn" in name}
        group = optimizer.param_groups[-1]
        own = [p for p in group["params"] if id(p) in slow]
        group["params"] = [p for p in group["params"] if id(p) not in slow]
        optimizer.add_param_group(group | {"params": own, "lr": group["lr"] / 4})
    rates = torch.optim.lr_scheduler.LambdaLR(
        optimizer, LearningRateSchedule("trapezoid", STEPS // 33, STEPS)
    )
    for step, rows in enumerate(order.split(8)[:STEPS]):
        ids = labels = train[rows]
        if arm == "lesson rows" or (arm == "few lesson rows" and step % 8 == 0):
            ids, labels = (torch.cat([train[rows], part]) for part in lesson_row())
        batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
        inputs = adapter.lm_inputs(model.train(), batch)
        with torch.autocast("cpu", torch.bfloat16), fast_kernels(model):
            loss = adapter.lm_loss(model, model, inputs, len(inputs["target_indices"]))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        rates.step()
    with torch.no_grad():
        losses = [model.eval()(ids, labels=ids).loss for ids in validation[:192].split(8)]
    gain = copy_gain(model, repeated_rows(tokenizer, 16))
    return {"loss": round(float(torch.stack(losses).mean()), 3), "copy_gain": round(gain, 2)}


if __name__ == "__main__":
    prepare_process()
    file = HERE / "prose.json"
    found = json.loads(file.read_bytes()) if file.is_file() else {}
    found |= {arm: trained(arm) for arm in sys.argv[3:] or ARMS}
    file.write_text(json.dumps(found, indent=2) + "\n")
