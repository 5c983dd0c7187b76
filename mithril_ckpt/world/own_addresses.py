"""This machine's addresses that other machines may reach. Nothing is sent or looked up to find them."""

import fcntl
import ipaddress
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_SIOCGIFADDR = 0x8915
_IFREQ_BYTES = 40
_NET = Path("/proc/thread-self/net")


def own_addresses() -> Iterator[str]:
    """Of the interfaces that have a route, the default route's first. Then IPv6 ones of global scope."""
    routes = [
        (row[7] != "00000000", int(row[6]), row[0]) for row in _table("route")[1:]
    ]  # By mask and metric.
    for *_, name in sorted(routes):
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as sock:
            answer = fcntl.ioctl(sock, _SIOCGIFADDR, name.encode().ljust(_IFREQ_BYTES, b"\0"))
            if not (address := ipaddress.IPv4Address(answer[20:24])).is_loopback:
                yield str(address)
    for number, _, _, scope, *_ in _table("if_inet6"):
        if not int(scope, 16):
            yield str(ipaddress.IPv6Address(int(number, 16)))


def _table(name: str) -> list[list[str]]:
    with suppress(OSError):
        return [line.split() for line in (_NET / name).read_text().splitlines()]
    return []
