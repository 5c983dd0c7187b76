"""The limit on open descriptors, for a process that holds a connection from every node or rank."""

import resource
from contextlib import suppress


def raise_descriptor_limit() -> None:
    """From the usual soft limit of 1,024 to the hard one. Child processes inherit it."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
