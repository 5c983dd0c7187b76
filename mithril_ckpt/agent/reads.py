"""Serves an agent's slots and local tier to restoring processes."""

from mithril_ckpt.agent.core import Agent
from mithril_ckpt.errors import Damaged, InvalidArgument
from mithril_ckpt.format.pieces import Receipt
from mithril_ckpt.tiers.memory import SlotReader
from mithril_ckpt.tiers.tier import Reader
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.messages import Bytes, Holdings, ManifestBytes, Open, Opened, Read, Survey, Surveyed


def survey(agent: Agent, channel: Channel, request: Survey) -> None:
    holdings = Holdings()
    if request.tier == "local":
        for tier in agent.local_tiers(request.run):
            found = tier.holdings(request.run)
            holdings.receipts.extend(found.receipts)
            holdings.committed.extend(found.committed)
    else:
        with agent.changed:
            ledger = agent.ledger
            for piece in ledger.pieces.values():
                if piece.slot and ledger.run == request.run:
                    holdings.receipts.append(piece.receipt)
    channel.send(Surveyed(holdings))


class OpenPiece:
    """The piece that one connection is reading."""

    def __init__(self, agent: Agent, channel: Channel) -> None:
        self._agent, self._channel = agent, channel
        self._open: tuple[Receipt, Reader] | None = None

    def open(self, request: Open) -> None:
        self.close()
        agent, receipt = self._agent, request.receipt
        if request.tier == "local":
            self._open = receipt, agent.open_local(receipt)
            return self._channel.send(Opened(None))
        with agent.changed:
            piece = agent.ledger.pieces.get((receipt.snapshot, receipt.rank))
            slot = agent.lease(piece) if piece and piece.receipt == receipt else None
        if slot is None:
            raise Damaged(f"{receipt} is no longer in the memory of node {agent.node}")
        self._open = receipt, slot
        self._channel.send(Opened(slot.region.id), [slot.region.fd] if self._channel.is_local else [])

    def send_manifest(self) -> None:
        self._channel.send(ManifestBytes(self._current()[1].manifest()))

    def send_span(self, request: Read) -> None:
        (receipt, reader), start, stop = self._current(), request.start, request.stop
        if not start < stop <= receipt.geometry.image_bytes:
            raise InvalidArgument(f"bytes {start} to {stop} are not inside the image of {receipt}")
        if isinstance(reader, SlotReader):
            self._channel.send(Bytes(stop - start))
            return self._channel.send_file(reader.region.fd, start, stop)
        for window in reader.stream(start, stop):
            self._channel.send(Bytes(len(window)))
            self._channel.send_raw(window)

    def close(self) -> None:
        if self._open:
            self._open[1].close()
            self._open = None

    def _current(self) -> tuple[Receipt, Reader]:
        if self._open is None:
            raise InvalidArgument("no piece is open on this connection")
        return self._open
