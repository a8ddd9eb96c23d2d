"""This module rebuilds the encoders from torch's layers, for one unpadded sentence at a time."""

import math

import torch
from torch import nn
from torch.nn import functional


def position_table(length, width):
    def value(position, column):
        angle = position / 10_000 ** (column // 2 * 2 / width)
        return math.cos(angle) if column % 2 else math.sin(angle)

    return torch.tensor([[value(row, column) for column in range(width)] for row in range(length)])


def plain_transformer(encoder, config, states):
    states = states + position_table(*states.shape)
    mask = (
        None
        if config.bidirectional
        else nn.Transformer.generate_square_subsequent_mask(len(states))
    )
    stock = nn.TransformerEncoderLayer(
        config.hidden_size,
        config.num_attention_heads,
        config.intermediate_size,
        dropout=0.0,
        norm_first=True,
    )
    for layer in encoder.layers:
        parts = {
            "self_attn.in_proj_": layer.attention.query_key_value,
            "self_attn.out_proj.": layer.attention.output,
            "linear1.": layer.feed_forward[0],
            "linear2.": layer.feed_forward[2],
            "norm1.": layer.attention_norm,
            "norm2.": layer.feed_forward_norm,
        }
        weights = {
            prefix + name: value
            for prefix, module in parts.items()
            for name, value in module.named_parameters()
        }
        states = torch.func.functional_call(stock, weights, (states, mask), strict=True)
    return encoder.final_norm(states)


def plain_lstm(encoder, config, states):
    stock = nn.LSTM(
        config.hidden_size,
        config.lstm_hidden_size,
        config.num_hidden_layers,
        bidirectional=config.bidirectional,
    )
    weights = {
        name.replace("_l0", f"_l{index}{suffix}"): value
        for index, layer in enumerate(encoder.layers)
        for suffix, direction in (("", layer.forwards), ("_reverse", layer.backwards))
        if direction is not None
        for name, value in direction.named_parameters()
    }
    return encoder.projection(torch.func.functional_call(stock, weights, (states,), strict=True)[0])


def plain_states(model, ids):
    config = model.config
    base = model.base_model
    body = plain_lstm if config.encoder == "lstm" else plain_transformer
    return body(base.encoder, config, base.embeddings(ids) * math.sqrt(config.hidden_size))


def plain_loss(model, batch):
    """Return the mean loss of a padded batch, computed from all its logits."""
    total = count = 0
    for ids, mask, labels in zip(
        batch["input_ids"], batch["attention_mask"].bool(), batch["labels"], strict=True
    ):
        logits = model.lm_head(plain_states(model, ids[mask]))
        labels = labels[mask]
        if not model.config.bidirectional:
            logits = logits[:-1]
            labels = labels[1:]
        total = total + functional.cross_entropy(logits, labels, reduction="sum")
        count += int((labels != -100).sum())
    return total / count
