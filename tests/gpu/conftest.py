"""Each check that takes `device` runs on the GPU, and is rehearsed on the CPU at a tiny size.

A rehearsal shows that the check itself works. It says nothing about a GPU.
"""

import pytest
import torch

from tests.gpu.card import ON_GPU


@pytest.fixture(
    params=[
        pytest.param("cuda:0", id="gpu", marks=ON_GPU),
        pytest.param("cpu", id="rehearsal"),
    ]
)
def device(request):
    return torch.device(request.param)
