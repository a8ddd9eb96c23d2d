"""Whole models as a user writes them: in one piece, and not registered with `transformers`."""

import torch
from torch import nn
from transformers import GPT2LMHeadModel, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class GruConfig(PreTrainedConfig):
    model_type = "my_gru"

    def __init__(self, vocab_size=100, hidden_size=24, num_hidden_layers=1, fault="", **kwargs):
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.num_hidden_layers = num_hidden_layers
        self.fault = fault
        super().__init__(**kwargs)


class GruForCausalLM(PreTrainedModel):
    config_class = GruConfig

    def __init__(self, config):
        super().__init__(config)
        width = config.hidden_size
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.gru = nn.GRU(width, width, config.num_hidden_layers, batch_first=True)
        self.norm = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, attention_mask=None):
        states = self.norm(self.gru(self.embed_tokens(input_ids))[0])
        faults = {"later": states.flip(1), "rows": states.flip(0), "length": states.shape[1]}
        return CausalLMOutput(logits=self.lm_head(states + faults.get(self.config.fault, 0)))


class ChangedGpt2(GPT2LMHeadModel):
    pass


class SubtlyWrongForCausalLM(GruForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("faint", torch.tensor(1e-9), persistent=config.fault != "unsaved")

    def forward(self, input_ids, attention_mask=None):
        logits = super().forward(input_ids).logits + self.faint
        places = torch.arange(input_ids.shape[1])[:, None]
        leaks = {"training": self.training, "chunk": places % 16 == 14}.get(self.config.fault, 0)
        return CausalLMOutput(logits=logits + leaks * nn.functional.pad(logits, (0, 0, -1, 1)))
