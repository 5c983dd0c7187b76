"""The agent process: puts its parts together, and hands each request to one of them."""

import faulthandler
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NoReturn

from mithril_ckpt.agent import coordinator_link, replication
from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.event_log import EventLog
from mithril_ckpt.agent.heartbeats import HeartbeatServer
from mithril_ckpt.agent.lifetime import Lifetime
from mithril_ckpt.agent.listeners import Listeners, serve_metrics
from mithril_ckpt.agent.private_keeper import PrivateKeeper
from mithril_ckpt.agent.readers import Readers
from mithril_ckpt.agent.step_news import StepNews
from mithril_ckpt.agent.successor_check import SuccessorCheck
from mithril_ckpt.agent.system import start_thread
from mithril_ckpt.agent.trainer_session import TrainerSession
from mithril_ckpt.agent.workers import DurableWorkers
from mithril_ckpt.errors import CheckpointError, InvalidArgument
from mithril_ckpt.tiers.landing import Landings
from mithril_ckpt.tiers.server import PieceServer
from mithril_ckpt.wire import messages as m
from mithril_ckpt.wire.agent_listener import Listener
from mithril_ckpt.wire.channel import Channel, ProtocolError, raise_descriptor_limit
from mithril_ckpt.wire.local_agents import metrics_address


def serve(listener: Listener, *, resident: bool) -> NoReturn:
    """Run an agent in this process. A resident one frees its memory where another would exit."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    faulthandler.enable(all_threads=False)
    threading.excepthook = lambda failure: _crash(listener, resident, failure.exc_value)
    raise_descriptor_limit()  # The coordinator has a link from every node.
    try:
        Daemon(listener, resident).lifetime.run()
    except InvalidArgument:
        listener.vacate(keep_log=True)
        raise
    except Exception as error:
        _crash(listener, resident, error)


def _crash(listener: Listener, resident: bool, error: BaseException | None) -> NoReturn:
    """Half an agent would leave waits hanging. Trainers start a whole one and hand their slots back."""
    try:
        account = "".join(traceback.format_exception(error))
        if resident:
            print(account, file=sys.stderr, flush=True)
        with listener.address.open_log() as file:  # Where its trainers look for the cause.
            file.write(account.encode(errors="replace"))
        listener.vacate(keep_log=True)
    finally:
        os._exit(1)


class Daemon:
    """Has no state but its parts."""

    def __init__(self, listener: Listener, resident: bool) -> None:
        self.crash = partial(_crash, listener, resident)
        self.agent = agent = Agent(listener.address.root, listener.address.node)
        self.successor_check, self.heartbeats = SuccessorCheck(agent), HeartbeatServer()
        start_thread("successor check", self.successor_check.run)
        self.events, self.keeper = EventLog(agent), PrivateKeeper()
        if metrics := metrics_address():
            start_thread("metrics", serve_metrics, self.events.sampler, agent.health, metrics)
        self.workers = DurableWorkers(agent, self.successor_check)
        self.step_news, self.landings = StepNews(agent), Landings()
        self.listeners = Listeners(listener, self._serve, Readers(agent, self._serve))
        self.lifetime = Lifetime(self, resident)

    def _serve(self, channel: Channel, receive: Callable[[Channel], m.Message] = Channel.receive) -> None:
        with closing(PieceServer(channel, self.agent.list_pieces, self.agent.open_piece)) as pieces:
            try:
                while True:
                    message = receive(channel)
                    try:
                        self._answer(channel, pieces, message)
                    except CheckpointError as error:
                        channel.send(m.Failure.of(error))
            finally:
                self.lifetime.stop_waiting(channel)
                self.keeper.hung_up(channel)

    def _answer(self, channel: Channel, pieces: PieceServer, message: m.Message) -> None:
        agent = self.agent
        match message:
            case m.Survey() | m.Open() | m.Release() | m.ReadManifest() | m.NameParts() | m.Read():
                pieces.answer(message)
            case m.AwaitStep():
                channel.send(self.step_news.answer(message))
            case m.Attach() if channel.is_local:
                TrainerSession(agent, self, channel).run(message)
                raise ConnectionAbortedError
            case m.Describe() if channel.is_local:
                channel.send(agent.describe())
            case m.StoreHeld() if channel.is_local:
                channel.send(self.lifetime.store_held(channel, message))
            case m.TakeOver() if channel.is_local:
                self.lifetime.queue_replacement(channel)
            case m.GetEvents():
                channel.send(self.events.answer(message))
            case m.Push():
                replication.receive(agent, self.landings, channel, message)
            case m.Stripe():
                self.landings.receive_stripe(channel, message)
            case m.Follow():
                coordinator_link.serve_link(agent, channel, message)
            case m.ShareLifeline() if channel.is_local:
                self.heartbeats.hold_lifeline(channel, message)
            case m.WatchTrainer():
                self.heartbeats.report(channel, message)
            case m.KeepPrivate():
                self.keeper.keep(channel, message)
            case m.AskPrivate():
                channel.send(self.keeper.answer(message))
            case m.Fence():
                agent.fence(message)
                channel.send(m.Done())
            case _:
                raise ProtocolError(f"unexpected {type(message).__name__}")
