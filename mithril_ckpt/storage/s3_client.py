"""botocore's blocking S3 client, made from options with s3fs's names.

Each request runs on its caller's thread. s3fs and aiobotocore pass every byte through one event loop, which
takes more CPU and cannot use a second core. s3fs also turns a missing bucket into FileNotFoundError, expands
globs, overlooks keys that a bulk delete refused, and retries on a schedule of its own. obstore is no faster,
and has other options and other rules for credentials.
"""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Container
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from mithril_ckpt.storage import aws_files
from mithril_ckpt.storage.retry import LONGEST_WAIT_S

# Firewalls forget an idle connection without a word, and urllib3 would keep it for ever.
_RECONNECT_AFTER_S = 60.0
_LIMITS = {"connect_timeout": 5, "read_timeout": 15, "max_pool_connections": 64}
_CONFIG: dict[str, Any] = {
    "retries": {"total_max_attempts": 1},
    # Every block carries a CRC32C of ours, so hashing chunks again would only cost CPU.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
}
# s3fs's names for the arguments of botocore's `create_client`.
_CLIENT_ARGUMENTS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "endpoint_url",
}
_ALIASES = {"username": "key", "password": "secret"}
_NOT_FOR_THE_SESSION = {
    *(*_CLIENT_ARGUMENTS, *_ALIASES, "use_ssl", "client_kwargs", "config_kwargs"),
    *("anon", "requester_pays", "s3_additional_kwargs", aws_files.OPTION),
    # The rest tune s3fs's files, caches and event loop, and mean nothing here.
    *("default_block_size", "default_fill_cache", "default_cache_type", "version_aware", "cache_regions"),
    *("max_concurrency", "fixed_upload_size", "local_expiry_check", "asynchronous", "loop", "session"),
    *("use_listings_cache", "listings_expiry_time", "max_paths", "skip_instance_cache"),
}
_AIOBOTOCORE_ONLY = {"connector_args", "http_session_cls", "warm_up_loader_caches"}
_TELLING_LOGGERS = (
    *("auth", "client", "configprovider", "endpoint", "hooks"),
    *("httpsession", "parsers", "regions", "utils"),
)

_in_request = ContextVar("in_request", default=False)


@dataclass
class _Login:
    """A botocore session with the credentials that it found, and its clients by `long_upload`."""

    session: Any = None
    expiring_credentials: Any = None
    connected_at_s: float = field(default_factory=time.monotonic)
    options: dict[str, Any] = field(default_factory=dict)  # With this process's fsspec configuration.
    clients: dict[bool, Any] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)  # Clients are thread-safe; a session is not.


class S3Client:
    """Owns the botocore clients of each process that uses it, made on first use. Any thread may call it.

    urllib3 sends a body under the connect timeout, which is too short for a busy link. So a `long_upload`
    goes through a second client with a longer one, and with `one_client` every request does.
    """

    def __init__(
        self, options: dict[str, Any], before_signing: Callable[..., None], one_client: bool
    ) -> None:
        self._options = options
        self._before_signing = before_signing
        self._one_client = one_client
        self._config = _config(options.get("config_kwargs") or {})
        self._stall_s = min(self._config["connect_timeout"] + self._config["read_timeout"], LONGEST_WAIT_S)
        # By process id: a forked child must use neither its parent's sockets nor its lock.
        self._logins: dict[int, _Login] = {}

    def call(self, method: str, *, long_upload: bool = False, **parameters: Any) -> Any:
        """One try at botocore's `method`, with those of the user's extra arguments that it takes."""
        token = _in_request.set(True)
        try:
            login = self._logins.setdefault(os.getpid(), _Login())
            client = self._ready_client(login, long_upload or self._one_client)
            operation = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method])
            extra = _extra_arguments(login.options, operation.input_shape.members)
            return getattr(client, method)(**extra | parameters)
        finally:
            _in_request.reset(token)

    def renew(self) -> None:
        """Look for credentials afresh before the next request."""
        self._logins.pop(os.getpid(), None)

    def _ready_client(self, login: _Login, long_upload: bool) -> Any:
        # Without the timeout, every thread in turn would wait out a stalled source of credentials.
        if not login.lock.acquire(timeout=self._stall_s):
            self.renew()
            raise TimeoutError(f"no progress for {self._stall_s:g} s in getting credentials")
        try:
            if time.monotonic() > login.connected_at_s + _RECONNECT_AFTER_S:
                login.connected_at_s = time.monotonic()
                for client in login.clients.values():
                    client.close()  # Its idle connections only. It can still be used.
            client = login.clients.get(long_upload) or self._add_client(login, long_upload)
            if login.expiring_credentials and login.expiring_credentials.refresh_needed(0):
                login.expiring_credentials.get_frozen_credentials()  # botocore's own lock has no timeout.
            return client
        finally:
            login.lock.release()

    def _add_client(self, login: _Login, long_upload: bool) -> Any:
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.credentials import RefreshableCredentials
        from fsspec.config import conf

        options = login.options = conf.get("s3", {}) | conf.get("s3a", {}) | self._options
        config, arguments = dict(self._config), _client_arguments(options)
        if login.session is None:
            login.session = _new_session(options, self._stall_s)
            # For the clients that botocore makes to ask STS and SSO, which would wait five minutes.
            limits = {name: config[name] for name in (*_LIMITS, "retries")}
            login.session.set_default_client_config(Config(**limits))
        if options.get("anon"):
            config["signature_version"] = UNSIGNED
        if long_upload:
            config["connect_timeout"] = self._stall_s
        client = login.session.create_client("s3", config=Config(**config), **arguments)
        if not options.get("anon") and arguments.get("aws_access_key_id") is None:
            found = login.session.get_credentials()
            login.expiring_credentials = found if isinstance(found, RefreshableCredentials) else None
        client.meta.events.register("before-sign.s3", self._before_signing)
        weakref.finalize(login, client.close).atexit = False
        login.clients[long_upload] = client
        return client


def _new_session(options: dict[str, Any], stall_s: float) -> Any:
    from botocore.session import Session

    _hide_debug_records()
    # What is left is `profile`, and any mistyped name, which botocore refuses.
    session = Session(**{name: value for name, value in options.items() if name not in _NOT_FOR_THE_SESSION})
    session.register_component("data_loader", _service_models())
    region = (options.get("client_kwargs") or {}).get("region_name")
    aws_files.apply(options.get(aws_files.OPTION) or {}, session, region, stall_s)
    return session


def _config(given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of botocore's `Config`: the user's `config_kwargs` over our defaults."""
    config = {name: value for name, value in (_CONFIG | given).items() if name not in _AIOBOTOCORE_ONLY}
    config |= {name: given.get(name) or default for name, default in _LIMITS.items()}
    config |= {name: min(config[name], LONGEST_WAIT_S) for name in ("connect_timeout", "read_timeout")}
    config["s3"] = {"payload_signing_enabled": False} | (given.get("s3") or {})
    if isinstance(given.get("client_cert"), list):  # JSON has no tuples, and botocore ignores a list.
        config["client_cert"] = (*given["client_cert"], None, None)[:2]  # The key file is optional.
    return config


def _client_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `create_client`."""
    arguments = {"use_ssl": options.get("use_ssl", True)} | (options.get("client_kwargs") or {})
    for alias, option in _ALIASES.items():
        if options.get(alias):
            if options.get(option) and options[option] != options[alias]:
                raise TypeError(f"give either {option} or {alias}, not both")
            options = options | {option: options[alias]}
    for option, name in _CLIENT_ARGUMENTS.items():
        is_used = options.get(option) is not None and (option == "endpoint_url" or not options.get("anon"))
        if is_used and arguments.setdefault(name, options[option]) != options[option]:
            raise TypeError(f"{option} contradicts client_kwargs[{name!r}]")
    return arguments


def _extra_arguments(options: dict[str, Any], accepted: Container[str]) -> dict[str, Any]:
    extra = {"RequestPayer": "requester"} if options.get("requester_pays") else {}
    extra |= options.get("s3_additional_kwargs") or {}
    return {name: value for name, value in extra.items() if name in accepted}


@cache
def _service_models() -> Any:
    """botocore's descriptions of the service, which each session would spend most of its start on parsing."""
    from botocore.loaders import create_loader

    return create_loader(os.environ.get("AWS_DATA_PATH"))


@cache
def _hide_debug_records() -> None:
    """Those about our requests only. They quote signed headers, session token included."""
    for name in _TELLING_LOGGERS:
        logger = logging.getLogger(f"botocore.{name}")
        logger.addFilter(lambda record: record.levelno > logging.DEBUG or not _in_request.get())
