"""These need only torch, so they run on each release whose private iterator WorkerGenerators extends."""

import random
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

from mithril_ckpt.integrations.worker_generators import ITERATORS, WorkerGenerators
from tests.recipes.jobs import only_when_long


def noisy(rows):
    return [*rows, random.random(), torch.rand(()).item()]


def _loader(**options):
    generator = torch.Generator().manual_seed(0)
    return DataLoader(range(16), 2, True, num_workers=2, collate_fn=noisy, generator=generator, **options)


def _rest(saved, done, **options):
    """How many batches a resume leaves out, and those after `done`."""
    workers = WorkerGenerators(loader := _loader(**options))
    skipped = workers.resume(saved, done, is_first_epoch=True)
    return skipped, list(loader)[done - skipped :]


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=[pytest.mark.long, only_when_long])])
def test_workers_go_on_with_their_numbers_and_the_loader_is_left_as_it_was(start):
    ITERATORS.check()
    whole, loader = list(_loader()), _loader(multiprocessing_context=start)
    attributes, workers = {*vars(loader)}, WorkerGenerators(loader)
    assert list(islice(loader, 3)) == whole[:3]
    assert _rest(workers.describe(3), 3, multiprocessing_context=start) == (3, whole[3:])
    workers.close()
    assert {*vars(loader)} == attributes


def test_a_second_iterator_in_the_middle_of_an_epoch_is_not_taken_for_the_first():
    whole, workers = list(_loader()), WorkerGenerators(loader := _loader())
    batches = iter(loader)
    assert list(islice(batches, 3)) == whole[:3]
    assert list(islice(loader, 3)) != whole[:3]
    assert _rest(workers.describe(3), 3) == (0, whole[3:])
