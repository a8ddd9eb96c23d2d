"""Trains one point of a learning curve in a plain `Trainer`: MODEL DATA_DIR SIZE OUTPUT_DIR."""

import sys

from datasets import load_dataset
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

name, folder, size, output_dir = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
data = load_dataset(folder).map(lambda rows: tokenizer(rows["text"]), batched=True)
trainer = Trainer(
    AutoModelForSequenceClassification.from_pretrained(name),
    TrainingArguments(
        output_dir,
        num_train_epochs=5,
        learning_rate=2e-4,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=128,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        load_best_model_at_end=True,
        metric_for_best_model="accuracy",
        use_cpu=True,
    ),
    train_dataset=data["train"].select(range(int(size))),
    eval_dataset=data["validation"],
    processing_class=tokenizer,
    compute_metrics=lambda p: {"accuracy": (p.predictions.argmax(1) == p.label_ids).mean()},
)
trainer.train()
print(trainer.evaluate(data["test"]))
trainer.save_model()
