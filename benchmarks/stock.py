"""Builds the stock models that one would use without tilt_hf, in the shape of a `TiltConfig`."""

from typing import Any

from torch import Tensor, nn
from transformers import BertConfig, BertForMaskedLM, GPT2Config, GPT2LMHeadModel
from transformers.modeling_outputs import CausalLMOutput

from tilt_hf import TiltConfig

_POSITIONS = 128


def gpt2(config: TiltConfig) -> Any:
    model = GPT2LMHeadModel(
        GPT2Config(
            vocab_size=config.vocab_size,
            n_positions=_POSITIONS,
            n_embd=config.hidden_size,
            n_layer=config.num_hidden_layers,
            n_head=config.num_attention_heads,
            n_inner=config.intermediate_size,
            activation_function="relu",
            bos_token_id=config.bos_token_id,
            eos_token_id=config.eos_token_id,
            use_cache=False,
        )
    )
    model.loss_type = "ForCausalLM"  # its default, which it would otherwise announce
    return model


def bert(config: TiltConfig) -> Any:
    shape = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
    values = {name: getattr(config, name) for name in (*shape, "intermediate_size")}
    return BertForMaskedLM(
        BertConfig(**values, hidden_act="relu", max_position_embeddings=_POSITIONS)
    )


class PaddedLstm(nn.Module):
    def __init__(self, config: TiltConfig) -> None:
        super().__init__()
        width, inner, layers = config.hidden_size, config.lstm_hidden_size, config.num_hidden_layers
        self.embeddings = nn.Embedding(config.vocab_size, width)
        nn.init.normal_(self.embeddings.weight, std=width**-0.5)
        self.lstm = nn.LSTM(width, inner, layers, batch_first=True, dropout=config.dropout)
        self.projection, self.head = nn.Linear(inner, width), nn.Linear(width, config.vocab_size)
        self.head.weight = self.embeddings.weight

    def forward(self, input_ids: Tensor, labels: Tensor, **_: Tensor) -> CausalLMOutput:
        logits = self.head(self.projection(self.lstm(self.embeddings(input_ids[:, :-1]))[0]))
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())
        return CausalLMOutput(loss=loss)
