"""The warm start in a stock `Trainer`, with the recipe of docs/warm_start.md.

    python examples/warm_start.py my_text.txt            # a 4 × 256 Llama
    python examples/warm_start.py my_text.txt my_model   # this config and tokenizer

Give it 8 MB of text or more: a warm start begins behind, and needs about 900 steps to get ahead.
"""

import hashlib
import sys
from pathlib import Path

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer
from transformers.trainer_utils import get_last_checkpoint

from tilt_hf import CopyGainCallback, muon_optimizer, warm_start

text = Path(sys.argv[1]).read_text(encoding="utf-8")
cut = len(text) - len(text) // 20  # The end of the text is for validation.

if sys.argv[2:]:
    config = transformers.AutoConfig.from_pretrained(sys.argv[2])
    tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[2])
else:
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(**shape, num_attention_heads=8, tie_word_embeddings=True)
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(text[:cut].splitlines(True), 4096, special_tokens=["<end>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<end>")


def rows(part):
    pieces = torch.tensor(tokenizer(part).input_ids).split(256)
    return [{"input_ids": ids, "labels": ids} for ids in pieces if len(ids) == 256]


# The same text and model resume.
folder = Path("runs", hashlib.sha256(repr([text, config]).encode()).hexdigest()[:8])
checkpoint = get_last_checkpoint(folder) if folder.is_dir() else None
if checkpoint:
    # Trainer alone would lose a layer that is saved under another name, as GPT-NeoX's last one is.
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
else:
    model = warm_start(config, tokenizer)  # The lessons take two minutes, and are then cached.

train = rows(text[:cut])
arguments = transformers.TrainingArguments(
    folder,
    num_train_epochs=1,
    per_device_train_batch_size=8,
    lr_scheduler_type="warmup_stable_decay",
    lr_scheduler_kwargs={"num_decay_steps": int(0.4 * len(train) / 8), "decay_type": "linear"},
    warmup_steps=0.03,
    logging_steps=100,
    save_steps=100,
    save_total_limit=1,
)
trainer = transformers.Trainer(
    model,
    arguments,
    train_dataset=train,
    eval_dataset=rows(text[cut:]),
    optimizers=(muon_optimizer(model), None),  # It sets the learning rate and the weight decay.
    callbacks=[CopyGainCallback(tokenizer)],  # If `copy_gain` falls to 0, the lessons are lost.
)
trainer.train(resume_from_checkpoint=checkpoint)
print(trainer.evaluate())
