"""The copy's test for NaN and infinity, against torch's own, on every kernel and for every dtype."""

import numpy as np
import pytest
import torch

from mithril_ckpt import _native
from mithril_ckpt.format.manifest import ITEM_BYTES
from mithril_ckpt.snapshot.copier import Copier
from mithril_ckpt.snapshot.copy_plan import NO_LAYOUTS, limit_for
from mithril_ckpt.state.tensors import TORCH_DTYPES
from tests.support.images import BLOCK_BYTES, Image, noise

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")
REAL = [name for name in ITEM_BYTES if "float" in name and name != "float4_e2m1fn_x2"]
COMPLEX = {"complex32": "float16", "bcomplex32": "bfloat16", "complex64": "float32", "complex128": "float64"}


def flagged(rows, limit, *, landed):
    """Each row of bytes is a run. With `landed` they are only summed, as after a GPU's copy."""
    count, nbytes = rows.shape
    stride = nbytes + -nbytes % 8
    image = np.full(-(-count * stride // BLOCK_BYTES) * BLOCK_BYTES, 0xFF, np.uint8)
    if landed:
        image[: count * stride].reshape(count, stride)[:, :nbytes] = rows
    at = np.arange(count)
    runs = np.stack(((rows.ctypes.data + at * nbytes) * (not landed), at * stride, 0 * at + nbytes), axis=1)
    crcs, flags = np.empty(len(image) // BLOCK_BYTES, np.uint32), np.zeros(count, np.uint8)
    scan = {"limits": np.tile(limit, (count, 1)), "flags": flags}
    _native.gather(image, 0, len(image), BLOCK_BYTES, crcs, runs, NO_LAYOUTS, 0, **scan).wait()
    assert _native.verify(image, BLOCK_BYTES, crcs) == []
    assert np.array_equal(image[: count * stride].reshape(count, stride)[:, :nbytes], rows)
    return flags.astype(bool)


def telling_values(dtype):
    """Every value of a small type. Of a wide one, each top 16 bits near the edge with a few low ones."""
    if dtype.itemsize <= 2:
        return torch.from_numpy(np.arange(1 << 8 * dtype.itemsize, dtype=f"u{dtype.itemsize}")).view(dtype)
    shift = 8 * dtype.itemsize - 16
    tops = [sign | top for sign in (0, 0x8000) for top in (0, 1, *range(0x7F00, 0x8000))]
    bits = [top << shift | low for top in tops for low in (0, 1, 0x7F80, 0xFFFF, (1 << shift) - 1)]
    return torch.from_numpy(np.array(bits, f"u{dtype.itemsize}")).view(dtype)


@pytest.mark.parametrize("infinity", [False, True])
@pytest.mark.parametrize("name", REAL)
def test_each_value_is_judged_as_torch_judges_it(kernel, name, infinity):
    values, limit = telling_values(TORCH_DTYPES[name]), limit_for(name, infinity=infinity)
    faulty = (~values.double().isfinite() if infinity else values.double().isnan()).numpy()
    assert faulty.any() and not faulty.all()
    rows = values.view(torch.uint8).view(len(values), -1).numpy()
    for repeats in (1, 128 // values.itemsize):  # In a partial line, and in vectors.
        for landed in (False, True):
            assert np.array_equal(flagged(np.tile(rows, repeats), limit, landed=landed), faulty)
    assert [_native.reaches(row, *limit) for row in rows[::7]] == faulty[::7].tolist()


@pytest.mark.parametrize("landed", [False, True])
@pytest.mark.parametrize("name", REAL)
def test_one_nan_is_found_at_every_position_and_only_in_its_run(kernel, name, landed):
    dtype = TORCH_DTYPES[name]
    count = 700 // dtype.itemsize | 1
    values = torch.full((2 * count, count), torch.finfo(dtype).max, dtype=torch.float64)
    values[::2].fill_diagonal_(torch.nan)
    rows = values.to(dtype).view(torch.uint8).numpy()
    assert flagged(rows, limit_for(name, infinity=True), landed=landed).tolist() == [True, False] * count


def test_a_complex_number_is_two_floats_and_other_dtypes_have_no_limit():
    for name in ITEM_BYTES.keys() - REAL:
        expected = limit_for(COMPLEX[name], infinity=True) if name in COMPLEX else (0, 0)
        assert limit_for(name, infinity=True) == expected


@pytest.mark.parametrize("threads", [1, 3])
def test_strided_and_unaligned_tensors_are_judged_by_their_own_elements(kernel, threads):
    def views():
        """Each lies among NaNs that are not its own."""
        for pick in (lambda t: t[1:, ::3], lambda t: t[:, 5:-5].t(), lambda t: t.view(-1)[3:-3]):
            yield pick(torch.full((700, 901), torch.nan, dtype=torch.bfloat16)).fill_(1)

    tensors = [*views(), *views(), *views(), noise(999, dtype=torch.int16)]
    for first, last in zip(tensors[3:6], tensors[6:9], strict=True):
        first[(0,) * first.ndim], last[(-1,) * last.ndim] = torch.inf, torch.nan
    image = Image(tensors)
    image.scan(infinity=True)
    image.start(Copier(threads)).wait()
    assert image.is_right() and image.batch.flags.tolist() == [0] * 3 + [1] * 6 + [0]
