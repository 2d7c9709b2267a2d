"""Models whose limit is known beforehand, and a stack of like layers of which one can be made costlier."""

import torch
from torch import nn


def product():
    return nn.Linear(2048, 2048)


class Elementwise(nn.Module):
    def forward(self, x):
        return (x * 2 + 1).relu()


def tiny():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = (
            nn.Parameter(torch.randn(shape) / shape[0] ** 0.5) for shape in [(width, hidden), (hidden, width)]
        )

    def forward(self, x):
        return (x @ self.up).tanh() @ self.down


def stack(costly=None, factor=4, width=128, hidden=128):
    model = nn.Sequential()
    model.blocks = nn.Sequential(*(Block(width, hidden * (factor if n == costly else 1)) for n in range(20)))
    return model


def encoder():
    return nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()


class Awkward(nn.Module):
    """Has channels that fill no block, a transposed operand, norms, and a recurrent layer that ends in a state."""

    def __init__(self):
        super().__init__()
        self.stem, self.mix, self.norm = nn.Conv2d(3, 20, 3), nn.Conv2d(20, 24, 1), nn.LayerNorm(24)
        self.up = nn.ConvTranspose2d(3, 5, 4, 2)
        self.lstm, self.gru = nn.LSTM(24, 8, 2, bidirectional=True, batch_first=True), nn.GRU(16, 8, batch_first=True)

    def forward(self, x):
        steps = self.norm(self.mix(self.stem(x)).flatten(2).transpose(1, 2))
        state = self.gru(self.lstm(steps)[0])[1][0]
        return nn.functional.normalize(
            torch.cat([state, (steps.transpose(1, 2) @ steps).flatten(1), self.up(x).flatten(1)], 1)
        )
