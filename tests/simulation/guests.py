"""A reader from outside the job. It may be slow, or stop for good with a piece open."""

from mithril_ckpt.errors import Damaged
from mithril_ckpt.wire.messages import Open
from tests.simulation.clock import Violation


def visit(cluster):
    rng = cluster.rng
    yield 20 * rng.random()
    process = rng.choice(list(cluster.machines.values())).process
    pieces = [p for p in process.agent.ledger.pieces.values() if p.slot and not p.guard] if process else []
    if not pieces:
        return
    receipt = rng.choice(pieces).receipt
    reader = process.agent.open_piece(Open(receipt, "memory", guest=True))
    if rng.random() < 0.3:
        cluster.seen["guest stopped"] += 1
        return
    try:
        for _ in range(rng.randint(1, 4)):
            yield 60 * rng.random() ** 2
            if not process.alive:
                return
            region, _, _ = next(reader.places(0, 1))
            if region.content != receipt:
                raise Violation(f"a guest is served {region.content} as {receipt}")
        cluster.seen["guest finished"] += 1
    except Damaged:
        cluster.seen["guest evicted"] += 1
    reader.close()
