"""Tiny checkpoints of other architectures, from their configs, with a tokenizer of BERT's kind."""

from string import ascii_lowercase, digits

import torch
import transformers

SHAPE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
KINDS = {
    "bert": {"intermediate_size": 32},
    "deberta": {"intermediate_size": 32, "pooler_hidden_size": 16, "relative_attention": True},
    "roberta": {
        "intermediate_size": 32,
        "max_position_embeddings": 514,
        "pad_token_id": 0,
    },  # CodeBERT's
    "gpt2": {"bos_token_id": 2, "eos_token_id": 3},
    "gpt_neox": {"intermediate_size": 32},  # Pythia's
    "llama": {"intermediate_size": 32},
}


def save_stock_model(kind, folder):
    symbols = [*ascii_lowercase, *digits, *"?-<>,"]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *symbols, *(f"##{s}" for s in symbols)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.BertTokenizer(vocabulary, model_max_length=512).save_pretrained(folder)
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokens), **SHAPE, **KINDS[kind])
    torch.manual_seed(1)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder
