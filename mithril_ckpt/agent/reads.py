"""What an agent has for those who read from it: its slots and its local tier."""

from functools import partial

from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.errors import Damaged, StorageError
from mithril_ckpt.format.pieces import Receipt
from mithril_ckpt.tiers.durable import DurableTier
from mithril_ckpt.tiers.server import PieceServer
from mithril_ckpt.tiers.tier import Reader
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.messages import Holdings, Open, Survey


def piece_server(agent: Agent, channel: Channel) -> PieceServer:
    return PieceServer(channel, partial(list_pieces, agent), partial(open_piece, agent))


def list_pieces(agent: Agent, request: Survey) -> Holdings:
    if request.tier == "local":
        found = [tier.holdings(request.run) for tier in _local_tiers(agent, request.run)]
        receipts = [receipt for one in found for receipt in one.receipts]
        return Holdings(receipts, [snapshot for one in found for snapshot in one.committed])
    return Holdings(agent.memory.receipts(request.run))


def open_piece(agent: Agent, request: Open) -> Reader:
    return (
        open_local(agent, request.receipt) if request.tier == "local" else agent.memory.open(request.receipt)
    )


def open_local(agent: Agent, receipt: Receipt) -> Reader:
    doubtful = None
    for tier in _local_tiers(agent, receipt.run):
        try:
            if receipt in tier.receipts(receipt.run, receipt.snapshot):
                return tier.open(receipt)
        except StorageError:
            doubtful = doubtful or tier  # Only a record may be unreadable; the checksums will tell.
    if doubtful:
        return doubtful.open(receipt)
    raise Damaged(f"{receipt} is not in the local tier of node {agent.node}")


def _local_tiers(agent: Agent, run: str) -> list[DurableTier]:
    return [agent.system.local_tier(local_dir, agent.url, run) for local_dir in reversed(agent.local_dirs)]
