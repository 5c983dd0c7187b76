"""Each check that takes `device` runs on the GPU, and is rehearsed on the CPU at a tiny size.

A rehearsal shows that the check itself works. It says nothing about a GPU.
"""

import pytest
import torch

_NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device")


@pytest.fixture(
    params=[
        pytest.param("cuda:0", id="gpu", marks=[pytest.mark.gpu, _NO_GPU]),
        pytest.param("cpu", id="rehearsal"),
    ]
)
def device(request):
    return torch.device(request.param)
