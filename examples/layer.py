"""A sequence layer of your own. docs/layers.md takes it to a report:

tilt-hf run architectures --encoder examples/layer.py:LinearAttention --trust_code --output_dir DIR
"""

from torch import nn
from torch.nn.functional import normalize


class LinearAttention(nn.Module):
    """Attention with no softmax, behind a short causal convolution."""

    use_positions = False

    def __init__(self, hidden_size, kernel_size=3):
        super().__init__()
        self.conv = nn.Conv1d(hidden_size, hidden_size, kernel_size, groups=hidden_size)
        self.query_key_value = nn.Linear(hidden_size, 3 * hidden_size)
        self.output = nn.Linear(hidden_size, hidden_size)

    def forward(self, states):  # [batch, length, hidden_size]
        padded = nn.functional.pad(states.mT, (self.conv.kernel_size[0] - 1, 0))
        query, key, value = self.query_key_value(self.conv(padded).mT).chunk(3, dim=-1)
        scores = normalize(query, dim=-1) @ normalize(key, dim=-1).mT
        return self.output(scores.tril() @ value)
