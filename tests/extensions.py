"""A user's own control and tasks, as docs/extending.md describes them."""

from statistics import fmean

from torch import nn
from transformers import AutoModelForSequenceClassification
from transformers.modeling_outputs import TokenClassifierOutput

from tilt_hf import (
    CustomTask,
    Metric,
    TiltForSequenceClassification,
    TiltModel,
    TiltPreTrainedModel,
    register_control,
    register_task,
)


@register_control("halved")
def halve(tensors):
    """half of each pretrained weight"""
    return {name: tensor / 2 for name, tensor in tensors.items()}


@register_task("is_long", metrics=[Metric("hits", "right answers (%)")])
class IsLong(CustomTask):
    """Whether a sentence has over eight words."""

    model_class = TiltForSequenceClassification
    auto_class = AutoModelForSequenceClassification

    def encode(self, row):
        ids = self.tokenizer(row["text"])["input_ids"]
        return {"input_ids": ids, "labels": int(len(row["text"].split()) > 8)}

    def metrics(self, split, records):
        return {"hits": fmean(record["prediction"] == record["label"] for record in records)}


class Tagger(TiltPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.tilt = TiltModel(config)
        self.tags = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def forward(self, input_ids, attention_mask, labels=None):
        logits = self.tags(self.tilt(input_ids, attention_mask).last_hidden_state)
        loss = None if labels is None else nn.functional.cross_entropy(logits.mT, labels)
        return TokenClassifierOutput(loss=loss, logits=logits)


@register_task("tagging", metrics=[Metric("accuracy", "accuracy (%)")])
class Tagging(CustomTask):
    """Whether each word opens or closes a bracket."""

    model_class = Tagger

    def encode(self, row):
        tags = [int(word.startswith("<")) for word in row["text"].split()]
        return {"input_ids": self.tokenizer(row["text"])["input_ids"], "labels": [-100, *tags]}

    def metrics(self, split, records):
        pairs = (zip(record["prediction"], record["label"], strict=True) for record in records)
        return {"accuracy": fmean(guess == tag for words in pairs for guess, tag in words)}
