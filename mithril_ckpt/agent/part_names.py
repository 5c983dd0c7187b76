"""Names the shared parts that trainers hand over, by their content."""

from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from mithril_ckpt._native import are_equal
from mithril_ckpt.agent.rules.slots import Piece
from mithril_ckpt.agent.system import needing_threads
from mithril_ckpt.tiers.held_parts import HeldPart, name_of

if TYPE_CHECKING:
    from mithril_ckpt.agent.agent import Agent


def names_of(agent: "Agent", piece: Piece, parts: Sequence[HeldPart]) -> list[str]:
    """Call with a lease on the piece, and without the lock. Equal checksums would prove nothing."""
    for number, (part, shape) in enumerate(zip(parts, piece.receipt.parts, strict=True)):
        with part.naming, needing_threads():
            if not part.name:
                part.name = _name_of_twin(agent, piece, number, part) or name_of(part.view, shape.chunk_bytes)
                agent.health.advance()
    return [part.name for part in parts]


def _name_of_twin(agent: "Agent", piece: Piece, number: int, part: HeldPart) -> str | None:
    """That of the same part in another step of the rank, if it still has the same bytes."""
    with agent.lock:
        steps = [
            other
            for other in agent.ledger.pieces.values()
            if (other.receipt.rank, other.receipt.parts) == (piece.receipt.rank, piece.receipt.parts)
            and other.parts
            and other.parts[number].name
        ]
        if not steps or not (reader := agent.lease(max(steps, key=lambda p: p.snapshot))):
            return None
    with closing(reader):
        twin = reader.parts[number]
        return twin.name if are_equal(twin.view, part.view) else None
