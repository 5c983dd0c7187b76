"""Reads chunks on the caller's thread, with requests that the asynchronous client has signed.

One event loop takes in about a gigabyte a second at most, since every buffer passes through Python on it.
"""

import os
import re
from contextvars import ContextVar
from http.client import HTTPException
from typing import Any

_MAX_REFUSAL_BYTES = 1 << 20
only_signing = ContextVar("only_signing", default=False)


class Signed(Exception):
    """Takes a request out of the client just before it would be sent."""


def intercept(request: Any, **_: object) -> None:
    if only_signing.get():
        raise Signed(request)


def connections_like(client: Any, fs: Any) -> Any:
    """botocore's blocking connection pool, with the client's timeouts, proxies and certificates."""
    from botocore.httpsession import URLLib3Session
    from botocore.utils import get_environ_proxies

    config = client.meta.config
    choices = (
        fs.client_kwargs.get("verify"),
        fs.session.get_config_variable("ca_bundle"),
        os.environ.get("REQUESTS_CA_BUNDLE", True),
    )
    return URLLib3Session(
        verify=next(choice for choice in choices if choice is not None),
        proxies=get_environ_proxies(client.meta.endpoint_url) if config.proxies is None else config.proxies,
        timeout=(config.connect_timeout or 5, config.read_timeout or 15),
        max_pool_connections=config.max_pool_connections,
        client_cert=tuple(config.client_cert) if isinstance(config.client_cert, list) else config.client_cert,
        proxies_config=config.proxies_config,
    )


def read_range(connections: Any, request: Any, offset: int, target: memoryview) -> int | None:
    """The bytes read. None for a reply that the client must deal with, such as one that names a region."""
    from botocore.exceptions import ClientError
    from botocore.parsers import create_parser
    from urllib3.exceptions import HTTPError

    reply = connections.send(request)
    body, status, done = reply.raw, reply.status_code, 0
    try:
        if status > 400:
            refusal = {"status_code": status, "headers": reply.headers, "body": body.read(_MAX_REFUSAL_BYTES)}
            raise ClientError(create_parser("rest-xml").parse(refusal, None), "GetObject")
        span = re.match(r"bytes (\d+)-(\d+)/", reply.headers.get("Content-Range", ""))
        if status != 206 or not span or int(span[1]) != offset:
            return None
        count = min(len(target), int(span[2]) + 1 - offset)
        stream = getattr(body, "_fp", body)  # urllib3's own `readinto` copies by way of a new buffer.
        while done < count:
            with target[done:count] as rest:
                if not (received := stream.readinto(rest)):
                    raise ConnectionError("the reply broke off")
            done += received
        return done
    except (HTTPError, HTTPException) as error:
        raise ConnectionError(str(error)) from None
    finally:
        if not body.closed:  # Not read to its end, so the connection cannot serve again.
            body.close()
        body.release_conn()
