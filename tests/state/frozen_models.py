"""Models with a frozen base, for the tests of `FrozenBase`."""

import torch
from torch import nn

from tests.support.sameness import bits


class Tuned(nn.Module):
    """`base` seeds the frozen parameters, which are tied, strided, empty and of several dtypes."""

    def __init__(self, base=0, seed=0, rows=37):
        super().__init__()
        torch.manual_seed(base)
        self.embed, self.fc, self.head = nn.Embedding(rows, 16), nn.Linear(16, 16), nn.Linear(16, rows)
        self.head.weight = self.embed.weight
        self.strided = nn.Parameter(torch.randn(5, 7).bfloat16().t())
        self.empty, self.scale = nn.Parameter(torch.empty(0, 3)), nn.Parameter(torch.rand(()))
        self.requires_grad_(False)
        self.codes = nn.Parameter(torch.randint(9, (11,), dtype=torch.uint8), requires_grad=False)
        torch.manual_seed(seed)
        self.adapter, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(16)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        return self.head(self.norm(self.fc(hidden) + self.adapter(hidden)))


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(8)).square().mean().backward()
    optimizer.step()


def contents(model):
    return {key: bits(value) for key, value in model.state_dict().items() if value.numel()}
