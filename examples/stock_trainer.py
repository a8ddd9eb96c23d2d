"""Train on an artificial language in a stock `Trainer`, on the tokens that `pretrain` uses.

    python examples/stock_trainer.py [STEPS]

It needs no data, and takes under a minute on two cores.
"""

import sys

from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments, pipeline

from tilt_hf import TiltConfig, TiltForCausalLM, language_tokenizer, load_artlang

name, words = "zipf_nesting_dependency", 100
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 500

data = load_artlang(name, vocab_size=words, num_sentences=64 * steps, num_held_out=500)
tokenizer = language_tokenizer(name, vocab_size=words)  # It adds the start and the end token.
data = data.map(lambda rows: tokenizer(rows["text"]), batched=True)

# The tokenizer has five special tokens besides the words.
config = TiltConfig(vocab_size=len(tokenizer), hidden_size=64, num_hidden_layers=2, dropout=0.0)
arguments = TrainingArguments(
    "runs/stock_trainer",
    num_train_epochs=1,
    per_device_train_batch_size=64,
    learning_rate=3e-3,
    warmup_steps=0.1,
    save_strategy="no",
)
trainer = Trainer(
    TiltForCausalLM(config),
    arguments,
    # For a language whose rows have `labels`, use `tilt_hf.DataCollatorForArtlang(tokenizer)`.
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=data["train"],
    eval_dataset=data["validation"],
)
trainer.train()
print(f"validation loss: {trainer.evaluate()['eval_loss']:.3f}")

# A prompt must not end with the end token, so the model is saved with a tokenizer that omits it.
trainer.save_model()
language_tokenizer(name, vocab_size=words, add_eos=False).save_pretrained(arguments.output_dir)
generate = pipeline("text-generation", arguments.output_dir)
print(generate("<1 <2", max_new_tokens=30)[0]["generated_text"])
