"""Counts what crosses the loopback interface of the rig's own network namespace, as the servers get it.

A server shows what it is by the first bytes of a connection. TCPStore's requests are parsed, so a `get` is
two (a wait and a get), and those that Gloo makes from C++ count too.
"""

import mmap
import re
import select
import socket
import struct
import threading
from collections import Counter

_ETH_P_IP, _SOL_PACKET, _RX_RING, _STATISTICS, _VERSION, _TPACKET_V3 = 0x0800, 263, 5, 6, 10, 2
_BLOCK_BYTES, _BLOCK_MS = 1 << 18, 50
_BLOCK = struct.Struct("=8xIII")  # Whether it is ours, its packets, and the first one's offset.
_PACKET = struct.Struct("=I8xI10xH")  # The next one's offset, its length, and its IP header's offset.
_TCP = struct.Struct("!2s2sI4xBB")
_SYN = 2

_STORE_HELLO = b"\0" + struct.pack("<I", 0x3C85F7CE)
# In the order of c10d's QueryType. s is a string, S a list of them, P of pairs, and a digit so many bytes.
_QUERIES = [
    *(("validate", "4"), ("set", "ss"), ("compare_set", "sss"), ("get", "s"), ("add", "s8"), ("check", "S")),
    *(("wait", "S"), ("num_keys", ""), ("delete", "s"), ("append", "ss"), ("multi_get", "S")),
    *(("multi_set", "P"), ("cancel_wait", ""), ("ping", "4"), ("queue_push", "ss"), ("queue_pop", "s")),
    *(("queue_len", "s"), ("list_keys", ""), ("barrier", "s8")),
]
_LENGTH = struct.Struct("<Q")
_VARIABLE = re.compile(rb"[^/]*[0-9][^/]*")
_FRAME = re.compile(rb"MTHR.{7,9}\xa4type.([A-Za-z]+)", re.DOTALL)


def take_request(data):
    """Remove a whole TCPStore request from the front of `data`. Returns its name and key, or None."""
    (name, fields), at, key = _QUERIES[data[0]], 1, None
    try:
        for field in fields:
            strings = field == "s"
            if field.isdigit():
                at += int(field)
            elif not strings:
                strings, at = _LENGTH.unpack_from(data, at)[0] * (2 if field == "P" else 1), at + 8
            for _ in range(strings):
                start, at = at + 8, at + 8 + _LENGTH.unpack_from(data, at)[0]
                key = key or bytes(data[start:at])
    except struct.error:
        return None
    if at > len(data):
        return None
    del data[:at]
    return f"{name} {_VARIABLE.sub(b'*', key or b'').decode(errors='replace').lstrip('/')}".strip()


class Stream:
    """One direction of a connection."""

    def __init__(self, position, back=None):
        self.position, self.early, self.unparsed = position, {}, bytearray()
        self.request = self.service = None  # Of the connection: kept in the client's stream.
        self.from_client = back or self

    def in_order(self, position, payload):
        """The bytes that are new. A busy machine sends some twice, or out of turn, even on loopback."""
        self.early[position] = max(payload, self.early.get(position, b""), key=len)
        fresh = b""
        while due := [at for at in self.early if (self.position - at) % 2**32 < 2**31]:
            part = self.early.pop(due[0])[(self.position - due[0]) % 2**32 :]
            self.position, fresh = (self.position + len(part)) % 2**32, fresh + part
        return fresh


class Wiretap:
    """`run` has one thread, and `read` another. `name_store` says which store is served at a port."""

    def __init__(self, name_store, blocks):
        self._name_store, self._at_mark = name_store, {}
        self._counts, self._streams, self._marked = Counter(), {}, threading.Event()
        self._socket = sock = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, 0)
        sock.setsockopt(_SOL_PACKET, _VERSION, _TPACKET_V3)
        ring = struct.pack("7I", _BLOCK_BYTES, blocks, _BLOCK_BYTES, blocks, _BLOCK_MS, 0, 0)
        sock.setsockopt(_SOL_PACKET, _RX_RING, ring)
        self._ring = mmap.mmap(sock.fileno(), _BLOCK_BYTES * blocks)
        sock.bind(("lo", _ETH_P_IP))

    def read(self):
        """The counts by (what, detail), with every packet sent before this call."""
        with socket.socket(type=socket.SOCK_DGRAM) as marker:
            marker.bind(("127.0.0.1", 0))
            marker.sendto(b"mark", marker.getsockname())
            self._marked.wait()
        self._marked.clear()
        if dropped := struct.unpack("3I", self._socket.getsockopt(_SOL_PACKET, _STATISTICS, 12))[1]:
            raise RuntimeError(f"the wiretap fell behind, and missed {dropped} packets")
        return self._at_mark

    def run(self):
        ring, start = self._ring, 0
        while True:
            while not (block := _BLOCK.unpack_from(ring, start))[0] & 1:
                select.select([self._socket], [], [], 1)
            at = start + block[2]
            for _ in range(block[1]):
                step, length, header = _PACKET.unpack_from(ring, at)
                self._see(ring[at + header : at + header + length])
                at += step
            struct.pack_into("=I", ring, start + 8, 0)
            start = (start + _BLOCK_BYTES) % len(ring)

    def _see(self, packet):
        at = (packet[0] & 15) * 4
        if packet[9] != socket.IPPROTO_TCP:
            if packet[9] == socket.IPPROTO_UDP and packet[at + 8 :] == b"mark":
                self._at_mark = dict(self._counts)
                self._marked.set()
            return
        from_port, to_port, position, words, flags = _TCP.unpack_from(packet, at)
        source, target = packet[12:16] + from_port, packet[16:20] + to_port
        if flags & _SYN:
            back = self._streams.get(target + source) if flags != _SYN else None
            self._streams[source + target] = Stream((position + 1) % 2**32, back)
        elif payload := packet[at + (words >> 4) * 4 :]:
            stream = self._streams[source + target]
            if fresh := stream.in_order(position, payload):
                self._count(stream, fresh, int.from_bytes(to_port))

    def _count(self, stream, data, to_port):
        client, counts = stream.from_client, self._counts
        if not client.service:
            is_store, is_agent = data.startswith(_STORE_HELLO), data.startswith(b"MTHR")
            client.service = self._name_store(to_port) if is_store else "agent" if is_agent else "link"
            counts["connections", client.service] += 1
        service = client.service
        if service == "agent":
            for kind in _FRAME.findall(data):
                client.request = kind.decode()
                counts["agent messages", client.request] += 1
        elif service != "link" and stream is client:
            unparsed = stream.unparsed
            unparsed += data
            while unparsed and (size := len(unparsed)) and (request := take_request(unparsed)):
                client.request = request
                counts[f"{service} requests", request] += 1
                counts[f"{service} bytes", request] += size - len(unparsed)
            return
        counts[f"{service} bytes", client.request or ""] += len(data)
