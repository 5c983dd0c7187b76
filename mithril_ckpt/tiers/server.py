"""Serves pieces to other processes: an agent's slots and local tier, or the torchft transport's state."""

from collections.abc import Callable

from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.format.pieces import Receipt
from mithril_ckpt.tiers.tier import Reader, SlotReader, extents
from mithril_ckpt.wire import messages as m
from mithril_ckpt.wire.bulk import carrier_for
from mithril_ckpt.wire.channel import Channel


class PieceServer:
    """Answers the reads on one connection, on its thread. Owns `reader`, the piece that is open on it."""

    def __init__(
        self,
        channel: Channel,
        list_pieces: Callable[[m.Survey], m.Holdings],
        open_piece: Callable[[m.Open], Reader],
    ) -> None:
        self._channel, self._list_pieces, self._open_piece = channel, list_pieces, open_piece
        self._receipt: Receipt | None = None
        self.reader: Reader | None = None

    def answer(self, request: m.Survey | m.Open | m.Release | m.ReadManifest | m.NameParts | m.Read) -> None:
        """A refusal is raised as a `CheckpointError`, for the caller to send."""
        channel = self._channel
        if isinstance(request, m.Survey):
            channel.send(m.Surveyed(self._list_pieces(request)))
        elif isinstance(request, m.Open):
            self.close()
            self._receipt, self.reader = request.receipt, self._open_piece(request)
            if isinstance(reader := self.reader, SlotReader) and channel.is_local and not request.guest:
                descriptors = [reader.region.fd, *(part.region.fd for part in reader.parts)]
                channel.send(m.Opened(reader.region.id, [part.offset for part in reader.parts]), descriptors)
            else:
                channel.send(m.Opened(None))
        elif isinstance(request, m.Release):
            self.close()
        elif not (self._receipt and self.reader):
            raise InvalidArgument("no piece is open on this connection")
        elif isinstance(request, m.ReadManifest):
            channel.send(m.ManifestBytes(self.reader.manifest()))
        elif isinstance(request, m.NameParts):
            channel.send(m.PartNames(self.reader.part_names()))
        elif request.start < request.stop <= self._receipt.nbytes:
            for extent in extents(self.reader, request.start, request.stop):
                channel.send(m.Bytes(extent.stop - extent.start))
                carrier_for(channel).send(extent)
        else:
            raise InvalidArgument(
                f"bytes {request.start} to {request.stop} are not inside the image of {self._receipt}"
            )

    def close(self) -> None:
        if self.reader:
            self.reader.close()
            self.reader = None
