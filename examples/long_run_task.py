"""The model and data that long_run.py and its evaluator share. There are so few batches that it overfits."""

import torch
from torch import nn

_BATCHES, _FEATURES = 3, 16


def build_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(_FEATURES, 256), nn.ReLU(), nn.Linear(256, 1))


def _examples(count, seed, noise):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, _FEATURES, generator=generator)
    return inputs, inputs[:, :4].sum(1, keepdim=True) + noise * torch.randn(count, 1, generator=generator)


def training_batch(number, rank):
    return _examples(32, seed=1 + rank * _BATCHES + number % _BATCHES, noise=2.0)


def loss_of(model, inputs, targets):
    device = next(model.parameters()).device
    return nn.functional.mse_loss(model(inputs.to(device)), targets.to(device))


@torch.no_grad()
def validation_loss(model):
    return loss_of(model, *_examples(512, seed=0, noise=0.0)).item()
