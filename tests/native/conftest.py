import pytest

from mithril_ckpt import _native


@pytest.fixture(params=_native.kernels())
def kernel(request):
    before = _native.kernel()
    assert _native.kernel(request.param) == request.param
    yield
    _native.kernel(before)
