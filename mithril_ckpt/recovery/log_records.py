"""What happened to the group, as log records that people and programs can both read."""

import logging
import time

logger = logging.getLogger("mithril_ckpt.recovery")


def report(kind: str, message: str, *, routine: bool = False, **fields: object) -> None:
    """The record's `event` attribute holds `kind`, the time `at`, and `fields`."""
    event = {"kind": kind, "at": time.time(), **fields}
    logger.log(logging.INFO if routine else logging.WARNING, "%s", message, extra={"event": event})
