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
        table = StatusTable()
        for item in order * 2:
            table.merge(item)
        results.add(table[snap(1)])
    (merged,) = results
    assert (merged.complete, merged.failed, merged.pending) == ({"memory"}, {"remote"}, set())


def test_only_changes_are_passed_on():
    table = StatusTable()
    table.merge(status(1, bound="memory"))
    table.merge(status(2, bound="memory"))
    version = table.version
    table.merge(status(2, bound="memory"))
    assert table.since(version) == []
    table.merge(status(1, complete="memory"))
    table.touch(snap(2))
    assert [changed.snapshot for changed in table.since(version)] == [snap(1), snap(2)]


def test_a_book_forgets_old_steps_but_none_that_is_pending():
    table = StatusTable()
    table.merge(status(1, bound="remote", epoch=1))
    table.merge(status(1, bound="remote", epoch=2))
    for step in range(2, 5000):
        table.merge(status(step, bound="memory", complete="memory", epoch=2))
    assert len(list(table)) <= 512
    assert [known.snapshot for known in table if known.pending] == [snap(1, epoch=2)]
