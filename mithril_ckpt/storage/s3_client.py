"""An s3fs client for ordinary threads: safe across a fork, renewable, and never stuck in a stall."""

import asyncio
import logging
import os
import selectors
import threading
import time
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from mithril_ckpt.storage import aws_files, s3_reads
from mithril_ckpt.storage.retry import LONGEST_WAIT_S

T = TypeVar("T")

_THREAD_NAME = "mithril-s3"
_CONFIG = {
    "connect_timeout": 5,
    "read_timeout": 15,
    "max_pool_connections": 64,
    "retries": {"total_max_attempts": 1},
    # Every block carries a CRC32C of ours, so hashing chunks again would only cost CPU.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
}
_TELLING_LOGGERS = ("auth", "endpoint", "hooks", "parsers", "regions", "configprovider", "utils", "client")


class Request:
    """One operation's use of the client. It is abandoned when it has not `advanced` for too long."""

    def __init__(self, session: "_Session") -> None:
        self._session = session
        self.advanced_at = time.monotonic()

    def advanced(self) -> None:
        self.advanced_at = time.monotonic()

    async def call(self, method: str, **parameters: Any) -> Any:
        # Straight to the client: s3fs's own calls turn a missing bucket into FileNotFoundError, expand
        # globs, overlook keys that a bulk delete refused, and retry on a schedule of their own.
        fs, client = self._session.fs, await self._session.client()
        operation = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method])
        extra = {**fs.req_kw, **fs.s3_additional_kwargs}
        known = {name: value for name, value in extra.items() if name in operation.input_shape.members}
        self.advanced()
        reply = await getattr(client, method)(**known | parameters)
        self.advanced()
        return reply

    async def sign(self, method: str, **parameters: Any) -> tuple[Any, Any]:
        """Blocking connections, and a request to send on them."""
        s3_reads.only_signing.set(True)  # Each operation is a task, with a context of its own.
        try:
            await self.call(method, **parameters)
        except s3_reads.Signed as signed:
            return await self._session.connections(), signed.args[0]
        raise AssertionError(f"{method} was sent")


class S3Client:
    """Runs operations on this process's I/O thread."""

    def __init__(self, options: dict[str, Any], before_signing: Callable[..., None]) -> None:
        config: dict[str, Any] = _CONFIG | (options.get("config_kwargs") or {})
        for name in ("connect_timeout", "read_timeout"):
            config[name] = config[name] and min(config[name], LONGEST_WAIT_S)
        config["s3"] = {"payload_signing_enabled": False} | (config.get("s3") or {})
        self._options = options | {"config_kwargs": config, "asynchronous": True, "skip_instance_cache": True}
        self._before_signing = before_signing
        self._stall_s = (config["connect_timeout"] or 5) + (config["read_timeout"] or 15)
        # By process id. A child keeps its parent's entry, since collecting it would close shared sockets.
        self._sessions: dict[int, _Session] = {}
        weakref.finalize(self, _close_ours, self._sessions)

    def run(self, operation: Callable[[Request], Awaitable[T]]) -> T:
        future = asyncio.run_coroutine_threadsafe(self._watched(operation), _io.loop())
        try:
            return future.result()
        finally:
            future.cancel()

    def renew(self) -> None:
        """Look for credentials afresh before the next operation."""
        if session := self._sessions.get(os.getpid()):
            session.stale = True

    async def _watched(self, operation: Callable[[Request], Awaitable[T]]) -> T:
        old = session = self._sessions.get(os.getpid())
        if session is None or session.stale:
            session = self._sessions[os.getpid()] = _Session(self._options, self._before_signing)
        request = Request(session)
        task = asyncio.ensure_future(operation(request))
        session.users += 1
        try:
            if old is not None and old is not session and not old.users:
                await old.close()
            # aiohttp's read timeout starts once a request is sent, so it misses a stalled upload.
            while not task.done():
                left_s = request.advanced_at + self._stall_s - time.monotonic()
                if left_s <= 0:
                    raise TimeoutError(f"no progress for {self._stall_s:g} s")
                await asyncio.wait([task], timeout=left_s)
            return task.result()
        finally:
            task.cancel()
            session.users -= 1
            if session.stale and not session.users:
                await session.close()


class _Session:
    """One client, with the credentials that it found when it was made."""

    def __init__(self, options: dict[str, Any], before_signing: Callable[..., None]) -> None:
        from aiobotocore.session import AioSession
        from s3fs import S3FileSystem

        self.fs = S3FileSystem(**{name: value for name, value in options.items() if name != aws_files.OPTION})
        if self.fs.session is None:
            self.fs.session = AioSession(**self.fs.kwargs)
            self.fs.session.register_component("data_loader", _models())
            region = self.fs.client_kwargs.get("region_name")
            aws_files.apply(options.get(aws_files.OPTION) or {}, self.fs.session, region)
        self.users = 0
        self.stale = False
        self._before_signing = before_signing
        self._client: Any = None
        self._connections: Any = None
        self._lock = asyncio.Lock()

    async def client(self) -> Any:
        async with self._lock:
            if self._client is None:
                self._client = await self.fs.set_session()
                self._client.meta.events.register("before-sign.s3", self._before_signing)
                # Not every request: signing one for S3 Express may first have to open a session.
                self._client.meta.events.register("before-send.s3.GetObject", s3_reads.intercept)
        return self._client

    async def connections(self) -> Any:
        """Made for the first chunk that is read. Most sessions only write or list."""
        client = await self.client()
        if self._connections is None:
            self._connections = s3_reads.connections_like(client, self.fs)
        return self._connections

    async def close(self) -> None:
        client, self._client, self.stale = self._client, None, True
        if self._connections is not None:
            self._connections.close()
        if client is not None:
            await client.close()


def broken_pin() -> str | None:
    """What to do if botocore is not a release that aiobotocore, which uses its insides, was made for."""
    from importlib import metadata

    from packaging.requirements import Requirement

    with suppress(metadata.PackageNotFoundError):
        ours, found = metadata.version("aiobotocore"), metadata.version("botocore")
        for wanted in map(Requirement, metadata.requires("aiobotocore") or ()):
            if wanted.name == "botocore" and found not in wanted.specifier:
                return (
                    f"aiobotocore {ours} needs {wanted}, but {found} is installed, as often happens when "
                    f"boto3 or awscli is added later. Run: pip install aiobotocore=={ours} boto3 '{wanted}'"
                )
    return None


@cache
def _models() -> Any:
    """botocore's descriptions of the service, which each session would spend most of its start on parsing."""
    from botocore.loaders import create_loader

    return create_loader(os.environ.get("AWS_DATA_PATH"))


class _IoThread:
    def __init__(self) -> None:
        self._loops: dict[int, asyncio.AbstractEventLoop] = {}
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=self._after_fork)

    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if os.getpid() not in self._loops:
                for package in ("botocore", "aiobotocore"):
                    for name in _TELLING_LOGGERS:
                        logging.getLogger(f"{package}.{name}").addFilter(_is_not_our_trace)
                # poll, not epoll: a forked child shares an epoll set, and could unhook our sockets from it.
                loop = asyncio.SelectorEventLoop(selectors.PollSelector())
                threading.Thread(target=loop.run_forever, name=_THREAD_NAME, daemon=True).start()
                self._loops[os.getpid()] = loop  # Only now: calls to a loop without a thread would never end.
            return self._loops[os.getpid()]

    def running_loop(self) -> asyncio.AbstractEventLoop:
        """For finalizers, which may run while their own thread holds the lock."""
        return self._loops[os.getpid()]

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        for loop in self._loops.values():
            # Or aiohttp would scold the child, as it exits, for leaving its parent's sessions open.
            loop.set_exception_handler(lambda *_: None)


_io = _IoThread()


def _is_not_our_trace(record: logging.LogRecord) -> bool:
    """botocore's debug records quote signed headers, session token included."""
    return record.levelno > logging.DEBUG or threading.current_thread().name != _THREAD_NAME


def _close_ours(sessions: dict[int, _Session]) -> None:
    if session := sessions.get(os.getpid()):
        closed = asyncio.run_coroutine_threadsafe(session.close(), _io.running_loop())
        if threading.current_thread().name != _THREAD_NAME:
            with suppress(Exception):
                closed.result(timeout=1)
