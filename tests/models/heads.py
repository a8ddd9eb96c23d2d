"""These helpers build a small model and a batch for every combination of encoder and head."""

from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from tilt_hf import DataCollatorForDependencyParsing, ElmoConfig, TiltConfig, models
from tilt_hf.data.tokenizers import elmo_tokenizer, word_tokenizer

TOKENIZER = word_tokenizer(list("abcdefgh"), add_eos=True)
TEXTS = ["a b c d e f g", "h", "c c a", "b d f h a"]
SHAPE = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "dropout": 0.0}
_TILT_HEADS = {
    "causal": (models.TiltForCausalLM, {}),
    "masked": (models.TiltForMaskedLM, {"bidirectional": True}),
    "classifier": (models.TiltForSequenceClassification, {"bidirectional": True, "num_labels": 3}),
    "causal_classifier": (models.TiltForSequenceClassification, {"num_labels": 3}),
    "parser": (
        models.TiltForDependencyParsing,
        {"bidirectional": True, "characters": "abc", "id2label": {0: "root", 1: "dep"}},
    ),
    "probe": (models.TiltForProbing, {"probe_offsets": [-1, 0]}),
}
_ELMO_HEADS = {
    "bilm": (models.ElmoForBidirectionalLM, {}),
    "classifier": (models.ElmoForSequenceClassification, {"num_labels": 3}),
}
NAMES = [f"{encoder}-{head}" for encoder in ("transformer", "lstm") for head in _TILT_HEADS]
NAMES += [f"elmo-{head}" for head in _ELMO_HEADS]


def heads(*only, without=()):
    """Parametrize a test's `name` with the given heads or encoders, or by default with all."""
    parts = {name: set(name.split("-")) for name in NAMES}
    names = [n for n in NAMES if (not only or parts[n] & {*only}) and not parts[n] & {*without}]
    return pytest.mark.parametrize("name", names)


@dataclass
class Case:
    name: str

    def __post_init__(self):
        self.encoder, self.head = self.name.split("-")
        self.tokenizer = elmo_tokenizer() if self.encoder == "elmo" else TOKENIZER

    def model(self, **values):
        """Build the model, with noise on every parameter so that no 0 or 1 can hide a fault."""
        torch.manual_seed(0)
        if self.encoder == "elmo":
            model_class, defaults = _ELMO_HEADS[self.head]
            shape = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 13, "dropout": 0.0}
            config = ElmoConfig(filters=[(1, 4), (2, 4)], **shape | defaults | values)
        else:
            model_class, defaults = _TILT_HEADS[self.head]
            config = TiltConfig(self.encoder, len(TOKENIZER), **SHAPE | defaults | values)
        model = model_class(config)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.1 * torch.randn_like(parameter)
        return model.eval()

    def collate(self, texts=TEXTS):
        if self.head == "parser":
            rows = [
                {"words": words, "heads": [*range(len(words))], "relations": ["dep"] * len(words)}
                for words in map(str.split, texts)
            ]
            config = TiltConfig(**_TILT_HEADS["parser"][1])
            return DataCollatorForDependencyParsing(TOKENIZER, config)(rows)
        batch = dict(self.tokenizer(list(texts), padding=True, return_tensors="pt"))
        if self.head.endswith("classifier"):
            return batch | {"labels": torch.tensor([len(text) % 3 for text in texts])}
        if self.head == "probe":
            columns = torch.ones(len(texts), dtype=torch.long)
            return batch | {"columns": columns, "labels": batch["input_ids"][:, :2]}
        words = [torch.tensor([-100, *ids[1:-1], -100]) for ids in TOKENIZER(list(texts)).input_ids]
        return batch | {"labels": pad_sequence(words, batch_first=True, padding_value=-100)}

    def implied_loss(self, logits, labels, **options):
        """Return the loss that a standard `transformers` head computes from these logits."""
        if self.head == "causal":
            logits = logits[:, :-1]
            labels = labels[:, 1:]
        return functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)
