"""An HTTP proxy on loopback that fails on request, to stand between the engine and an S3 server.

with FaultyProxy(s3.endpoint) as proxy:
    options = s3.through(proxy).options
    fault = proxy.inject("lost_reply", method="PUT", path="commit")
    ...
    assert fault.fired == 1
"""

import http.client
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def refusal(status, code, message="Injected by the proxy."):
    return status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


REPLIES = {
    "503": refusal(503, "SlowDown"),
    "unavailable": refusal(503, "ServiceUnavailable"),
    "500": refusal(500, "InternalError"),
    "conflict": refusal(409, "ConditionalRequestConflict"),
    "expired": refusal(400, "ExpiredToken"),
    "denied": refusal(403, "AccessDenied"),
    "unsupported": refusal(501, "NotImplemented"),
    "gateway_200": (200, b"<html><body>Welcome</body></html>"),
    "gateway_404": (404, b"no route"),
    "gateway_502": (502, b"<html>Bad gateway"),
}
ACTIONS = {
    "reset": "drop the connection before the server hears of the request",
    "lost_reply": "let the server do the work, then drop the connection",
    "cut_body": "send half of the reply's body, then drop the connection",
    "stall": "read no body and send nothing, until the fault is stopped",
    "stall_upload": "ask for the body, then read none of it",
    "stall_body": "send half of the reply's body, then nothing",
    "flip_upload": "flip one bit of the request's body",
    "ignore_condition": "drop If-None-Match, as some S3 look-alikes do",
    "ignore_range": "drop Range",
}


@dataclass(frozen=True)
class Seen:
    method: str
    path: str
    """Unquoted, with the query."""
    headers: dict
    """With names in lower case."""


class Fault:
    def __init__(self, kind, times, after, matches):
        self.kind = kind
        self.fired = 0
        self.stopped = threading.Event()
        self._times = times
        self._to_spare = after
        self._matches = matches

    def stop(self):
        """Fire no more, and drop the connections that are stalled."""
        self.stopped.set()

    def claims(self, seen):
        if self.stopped.is_set() or self.fired == self._times or not self._matches(seen):
            return False
        if self._to_spare:
            self._to_spare -= 1
            return False
        self.fired += 1
        return True


class FaultyProxy:
    def __init__(self, upstream):
        self.upstream = urlsplit(upstream)
        assert self.upstream.hostname == "127.0.0.1"
        self.requests = []
        self._faults = []
        self._connections = set()
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.heal()
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def inject(self, kind, times=1, *, method=None, path="", after=0, when=None):
        """Fail `times` matching requests (None: all), after sparing the first `after` of them.

        `kind` is a name in REPLIES or ACTIONS, or a (status, body) reply. `path` is a substring, and `when`
        a predicate on a `Seen`. Of several faults that match, the oldest fires.
        """
        assert isinstance(kind, tuple) or kind in REPLIES or kind in ACTIONS

        def matches(seen):
            return method in (None, seen.method) and path in seen.path and (when is None or when(seen))

        fault = Fault(kind, times, after, matches)
        with self._lock:
            self._faults.append(fault)
        return fault

    @contextmanager
    def outage(self, kind="reset"):
        """Fail every request inside the block."""
        fault = self.inject(kind, None)
        try:
            yield fault
        finally:
            fault.stop()

    def heal(self):
        """Stop every fault."""
        for fault in self._faults:
            fault.stop()

    def _admit(self, seen):
        with self._lock:
            self.requests.append(seen)
            return next((fault for fault in self._faults if fault.claims(seen)), None)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        connections = self.server.proxy._connections
        connections.add(self.connection)
        try:
            with suppress(OSError, http.client.HTTPException):  # either side may hang up or be killed
                super().handle()
        finally:
            connections.discard(self.connection)

    def handle_expect_100(self):
        return True  # answered later, once the fault is known

    def _relay(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        fault = self.server.proxy._admit(Seen(self.command, unquote(self.path), dict(headers)))
        kind = fault and fault.kind
        if kind not in ("reset", "stall") and headers.pop("expect", None):
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if kind in ("reset", "stall", "stall_upload"):
            return self._drop(fault)
        size_bytes = int(headers.get("content-length", 0))
        body = self.rfile.read(size_bytes)
        if len(body) < size_bytes:
            return self._drop(None)
        if isinstance(kind, tuple) or kind in REPLIES:
            status, content = REPLIES.get(kind, kind)
            self._send_head(status, [("Content-Length", len(content))])
            return self.wfile.write(b"" if self.command == "HEAD" else content)
        if kind == "flip_upload":
            body = bytes([body[0] ^ 1]) + body[1:]
        headers.pop({"ignore_condition": "if-none-match", "ignore_range": "range"}.get(kind), None)
        status, reply_headers, content = self._forward(headers, body)
        if kind == "lost_reply":
            return self._drop(fault)
        self._send_head(status, reply_headers)
        if kind in ("cut_body", "stall_body"):
            self.wfile.write(content[: len(content) // 2])
            return self._drop(fault)
        return self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = _relay

    def _forward(self, headers, body):
        # The Host header goes through as it came, since the signature covers it.
        upstream = http.client.HTTPConnection(self.server.proxy.upstream.netloc, timeout=120)
        try:
            upstream.request(self.command, self.path, body or None, headers)
            reply = upstream.getresponse()
            content = reply.read()
        finally:
            upstream.close()
        hop = ("connection", "transfer-encoding", "content-length")
        kept = [(name, value) for name, value in reply.getheaders() if name.lower() not in hop]
        length = reply.getheader("Content-Length", len(content))
        return reply.status, [*kept, ("Content-Length", length)], content

    def _send_head(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, str(value))
        self.end_headers()

    def _drop(self, fault):
        if fault and fault.kind.startswith("stall"):
            fault.stopped.wait()
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True
