"""Which path a card gets, on the driver double."""

import pytest
import torch

from mithril_ckpt.errors import CheckpointWarning, InvalidArgument
from mithril_ckpt.snapshot.copier import Copier, describe_copy_paths
from tests.support.cuda_double import GPU, MAPPING_BYTES, weights
from tests.support.images import Image, awkward_tensors, bytes_of, noise

pytestmark = pytest.mark.filterwarnings("error::mithril_ckpt.errors.CheckpointWarning")


@pytest.mark.parametrize("gpu", [{"version": 12000}, {"version": 13000}], indirect=True)
@pytest.mark.parametrize("capability", [70, 75, 90, 120], ids=["V100", "T4", "H100", "newer"])
def test_the_shipped_kernel_loads_on_every_driver_and_card_that_torch_serves(gpu, capability):
    gpu.set("capability", capability)
    assert describe_copy_paths(gpu)["cuda:0"].startswith("native CUDA")


def test_a_card_too_old_for_the_kernel_is_copied_through_torch(gpu):
    gpu.set("capability", 61)
    image = Image(weights(gpu))
    with pytest.warns(CheckpointWarning, match="cuModuleLoadData.*209.*Using torch"):
        image.start(Copier(runtime=gpu)).wait()
    assert image.is_right()


def test_the_native_path_can_be_switched_off(gpu, monkeypatch):
    monkeypatch.setenv("MITHRIL_CUDA", "0")
    assert describe_copy_paths(gpu)["cuda:0"] == "torch copies (MITHRIL_CUDA=0)"
    monkeypatch.setenv("MITHRIL_CUDA", "off")
    with pytest.raises(InvalidArgument, match="MITHRIL_CUDA is 'off'"):
        describe_copy_paths(gpu)


@pytest.mark.parametrize("gpu", [{"real_sizes": True}], indirect=True)
def test_batches_that_stop_at_the_end_of_a_mapping_are_not_trusted(gpu):
    gpu.expandable_segments = True
    copier = Copier(runtime=gpu)
    with pytest.warns(CheckpointWarning, match="read wrong bytes.*Using single copies"):
        Image(weights(gpu)).start(copier).wait()
    image = Image([gpu.to_device(noise(n)) for n in (200_000, MAPPING_BYTES + 200_000)])
    image.start(copier).wait()
    assert image.is_right()


@pytest.mark.parametrize("pinned", [False, True])
def test_a_card_that_torchs_cache_fills_gets_the_native_path(gpu, pinned):
    image, copier = Image(weights(gpu)), Copier(runtime=gpu)
    gpu.cache_is_what_fills_it = True
    gpu.set("full", 1)
    if pinned:
        copier.pin(image.memory, [GPU])
    image.start(copier).wait()
    assert image.is_right() and gpu.count("refusals") and gpu.count("cache releases") == 1
    assert gpu.count("cuLaunchKernel") and bool(gpu.count("pageable copies")) != pinned


def test_a_full_card_is_saved_and_restored_through_torch_until_it_has_room(gpu):
    image = Image([gpu.to_device(tensor.detach()) for tensor in awkward_tensors()])
    targets = [gpu.to_device(torch.zeros(t.shape, dtype=t.dtype)) for t in image.batch.tensors]
    copier = Copier(runtime=gpu)

    def save(times):
        for _ in range(times):
            image.memory[image.batch.start : image.batch.stop] = b"\xaa" * (
                image.batch.stop - image.batch.start
            )
            image.start(copier).wait()
            assert image.is_right()

    gpu.set("full", 1)
    with pytest.warns(CheckpointWarning) as caught:
        save(9)
        assert gpu.count("cache releases") == 4  # At saves 1, 2, 4 and 8.
        restoring = copier.sink(targets)
        assert image.scatter(restoring) == []
        restoring.finish()
    assert list(map(bytes_of, targets)) == list(map(bytes_of, image.batch.tensors))
    assert [str(warning.message)[:14] for warning in caught] == ["cuda:0 is full", "Cannot pin hos"]
    assert not gpu.count("cuLaunchKernel")
    assert "ulimit" not in str(caught[1].message)

    gpu.set("full", 0)
    save(6)
    assert gpu.count("cuLaunchKernel")
