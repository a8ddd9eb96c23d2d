"""This module computes a word's vector from its characters, for the dependency parser."""

import math

import torch
from torch import Tensor, nn

from .configuration_tilt import TiltConfig
from .lstm import LstmLayer
from .packing import Packing, to_device

UNKNOWN_CHARACTER = 1  # 0 is padding, and `config.characters` start at 2


class CharacterEncoder(nn.Module):
    """A character-level BiLSTM that represents a word by the final states of its two directions."""

    def __init__(self, config: TiltConfig) -> None:
        super().__init__()
        width = config.character_size
        self.embeddings = nn.Embedding(len(config.characters or "") + 2, width)
        self.lstm = LstmLayer(width, width // 2, bidirectional=True)

    def forward(self, spellings: Tensor) -> Tensor:
        """Map character ids [words, characters], right-padded with 0, to vectors [words, width]."""
        spellings = spellings.cpu()
        device = self.embeddings.weight.device
        real = spellings != 0
        packing = Packing(real, device)
        first = torch.zeros(len(spellings), dtype=torch.long)
        starts = (packing.positions == 0).nonzero().squeeze(1)
        first[packing.rows[starts]] = starts
        ids, first, last = (
            to_device(part, device)
            for part in (packing.pack(spellings), first, first + real.sum(1) - 1)
        )
        characters = self.embeddings(ids)
        states = self.lstm(characters * math.sqrt(characters.shape[-1]), packing.to(device))
        forwards, backwards = states.chunk(2, dim=-1)
        return torch.cat([forwards.index_select(0, last), backwards.index_select(0, first)], dim=-1)
