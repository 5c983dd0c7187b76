import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

import mithril_ckpt as mc
from mithril_ckpt.recovery.store import serve
from mithril_ckpt.world import waits
from mithril_ckpt.world.bounded_store import BoundedStore


@pytest.fixture(params=["memory", "file", "tcp"])
def store(request, tmp_path):
    if request.param == "tcp":
        raw = serve()
    else:
        raw = dist.HashStore() if request.param == "memory" else dist.FileStore(str(tmp_path / "store"), 1)
    yield (bounded := BoundedStore(raw, 60))
    bounded.caller.close()


def polls_in(wait_s, crowd):
    waited_s = polls = 0
    while waited_s < wait_s:
        waited_s, polls = waited_s + waits.pause_s(waited_s, crowd), polls + 1
    return polls, waited_s


def test_a_crowd_polls_seldom_and_a_few_are_not_kept_waiting():
    assert polls_in(10, 16_384)[0] <= 15 and polls_in(10, 256)[0] <= 35
    for wait_s in (0.001, 0.1, 10):
        assert polls_in(wait_s, 2)[1] <= 1.01 * wait_s + min(wait_s, 0.01)


def test_peek_tells_an_empty_value_from_none(store):
    assert store.peek("key") is None and not store.check(["key"])
    store.set("key", "")
    assert store.peek("key") == b""


def meanwhile(store, first_work, second_work):
    """The outcomes of two callers. The first one's work ends only once the second is waiting."""
    working, waiting = threading.Event(), threading.Event()

    def work():
        working.set()
        waiting.wait()
        return first_work()

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(waits.once, store, "key", work, 2)
        working.wait()
        second = pool.submit(waits.once, store, "key", second_work, 2, waiting.set)
    return [one.exception() or one.result() for one in (first, second)]


def raising(error):
    def work():
        raise error

    return work


def test_those_who_wait_share_a_result_or_an_error_but_no_interruption(store, monkeypatch):
    monkeypatch.setattr(waits, "_LEAST_PATIENCE_S", 600)
    errors = meanwhile(store, raising(mc.Fenced("too late")), lambda: b"second")
    assert [(type(error), str(error)) for error in errors] == [(mc.Fenced, "too late")] * 2
    assert meanwhile(store, lambda: b"first", lambda: b"second") == [b"first"] * 2
    store.set("key", "")
    assert meanwhile(store, raising(mc.SnapshotDropped("fenced")), lambda: b"second")[1] == b"second"


def test_another_takes_over_from_one_that_never_finishes(store, monkeypatch):
    monkeypatch.setattr(waits, "_LEAST_PATIENCE_S", 0.01)
    taken_over = []

    def stuck():
        taken_over.append(waits.once(store, "key", lambda: b"second", 2))
        raise mc.Timeout("too late to matter")

    with pytest.raises(mc.Timeout):
        waits.once(store, "key", stuck, 2)
    assert taken_over == [waits.once(store, "key", lambda: b"third", 2)] == [b"second"]


def test_a_result_that_was_forgotten_in_the_making_is_made_again(store):
    def work():
        if not store.add("tries", 1) > 1:
            store.set("key", "")
        return store.get("tries")

    assert waits.once(store, "key", work, 1) == b"2"
