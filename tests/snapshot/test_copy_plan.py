import pytest
import torch

from mithril_ckpt import _native
from mithril_ckpt.snapshot.copy_plan import HOST, locate, scan_tensors
from tests.support.images import awkward_tensors, noise

DTYPES = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str)


def as_torch_tells_it(tensors):
    return [(t.data_ptr(), t.nbytes, t.is_contiguous(), HOST) for t in tensors]


@pytest.mark.parametrize("through_dlpack", [True, False])
def test_locate_agrees_with_torch(through_dlpack, monkeypatch):
    with torch.inference_mode():
        tensors = [*awkward_tensors(), noise(4, 1, 5).permute(1, 0, 2), noise(9, 9)[3:3].t()]
    tensors += [noise(9, 9)[4:], torch.ones(3, requires_grad=True)]
    if not through_dlpack:
        monkeypatch.setattr(_native, "describe", lambda *_: None)
    assert (scan_tensors(tensors) is not None) == through_dlpack
    assert list(zip(*locate(tensors), strict=True)) == as_torch_tells_it(tensors)
    assert not len(locate([]).sizes)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_locate_sizes_every_dtype_as_torch_does():
    for dtype in DTYPES:
        if not str(dtype).startswith(("torch.qint", "torch.quint")):
            tensors = [noise(6, 16).view(dtype)[1:]]
            assert list(zip(*locate(tensors), strict=True)) == as_torch_tells_it(tensors), dtype
