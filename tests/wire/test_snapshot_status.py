from itertools import permutations

from mithril_ckpt.wire.messages import SnapshotStatus
from mithril_ckpt.wire.snapshot_status import StatusTable
from tests.support.rules import snap, status


def test_news_merges_to_the_same_status_in_any_order():
    news = [
        status(1, bound="memory remote"),
        status(1, complete="memory"),
        SnapshotStatus(snap(1), failed=frozenset({"remote"}), reason="b"),
        SnapshotStatus(snap(1), failed=frozenset({"remote"}), reason="a"),
    ]
    results = set()
    for order in permutations(news):
        book = StatusTable()
        for item in order * 2:
            book.merge(item)
        results.add(book[snap(1)])
    (merged,) = results
    assert (merged.complete, merged.failed, merged.pending) == ({"memory"}, {"remote"}, set())


def test_only_changes_are_passed_on():
    book = StatusTable()
    book.merge(status(1, bound="memory"))
    book.merge(status(2, bound="memory"))
    version = book.version
    book.merge(status(2, bound="memory"))
    assert book.since(version) == []
    book.merge(status(1, complete="memory"))
    book.touch(snap(2))
    assert [changed.snapshot for changed in book.since(version)] == [snap(1), snap(2)]


def test_a_book_forgets_old_steps_but_none_that_is_pending():
    book = StatusTable()
    book.merge(status(1, bound="remote", epoch=1))
    book.merge(status(1, bound="remote", epoch=2))
    for step in range(2, 5000):
        book.merge(status(step, bound="memory", complete="memory", epoch=2))
    assert len(list(book)) <= 512
    assert [known.snapshot for known in book if known.pending] == [snap(1, epoch=2)]
