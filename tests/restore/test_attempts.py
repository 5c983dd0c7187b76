"""A restore that is tried again has room for the tensors that it makes."""

import gc
import weakref

import pytest

import mithril_ckpt as mc
from mithril_ckpt.restore.planning import targets
from tests.support.runs import Training, flip_bit, piece_folder


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.filterwarnings("ignore:restored the older")
@pytest.mark.parametrize("calls", [1, 2])
def test_a_failed_attempts_tensors_are_freed_before_the_next(tmp_path, monkeypatch, no_collections, calls):
    trained, made, alive = Training(), [], []
    with mc.Checkpointer(tmp_path) as ckpt:
        for step in (1, 2):
            trained.step()
            ckpt.save(step, trained.state)
    flip_bit(piece_folder(tmp_path, 2) / "c/0")

    def counted(*args, empty=targets._empty):
        made.append(weakref.ref(tensor := empty(*args)))
        alive.append(sum(one() is not None for one in made))
        return tensor

    monkeypatch.setattr(targets, "_empty", counted)
    with mc.Checkpointer(tmp_path) as ckpt:
        state = Training().state
        if calls == 2:
            with pytest.raises(mc.Damaged):
                ckpt.restore(state, 2)
        assert ckpt.restore(state, 1 if calls == 2 else None).step == 1
    assert made and max(alive) <= len(made) // 2
