from msgspec.structs import replace

from mithril_ckpt.recovery.rules import membership, record
from mithril_ckpt.recovery.rules.membership import GroupFault, GroupPolicy, Spare, Stage


def test_a_follower_reads_little_through_steps_and_recoveries_of_a_large_group():
    writer, follower, bases, fetched, sizes = record.Records(), record.Records(), {}, [], []
    standing = None

    def write(view):
        nonlocal standing
        view = replace(view, version=len(sizes))
        data, base = writer.encode(view, standing, bases.__getitem__)
        if base is not None:
            bases[base] = record.encode_whole(standing[1])
        assert follower.decode(data, lambda number: fetched.append(number) or bases[number])[0] == view
        standing = data, view
        sizes.append(len(data))
        return view

    def train(view):
        while view.stage is not Stage.RUN:
            view = write(membership.advance(view, [None], alike=True))
        return write(membership.advance(write(membership.advance(view))))

    view = write(membership.begin(None, GroupPolicy(2048, 2048, 8, 100)))
    names = [f"node-{number}:12345:0123abcd" for number in range(2048 + 40)]
    view = train(
        write(membership.arrive(view, [Spare(n, r if r < 2048 else None) for r, n in enumerate(names)]))
    )
    started = len(sizes)
    for victim in names[1:2000:50]:
        view = train(write(membership.fence(view, names[0], GroupFault(victim, 0, "exited", 1.7e9))))
        assert sizes[-1] < 400
    assert max(sizes[started:]) < 1000 and not fetched
    assert record.Records().decode(standing[0], bases.__getitem__)[0] == view  # One who has just come.
