"""The words for names, sizes, durations and kinds of time that the commands share."""

from datetime import UTC, datetime

LABELS = {
    "training": "Useful training",
    "stalls": "Stalls for saving",
    "replay": "Replayed steps",
    "restart": "Restarts",
    "restore": "Restores",
    "replica_recovery": "Replica recovery",
    "absent_replicas": "Absent replicas",
    "stragglers": "Stragglers",
    "paused": "Closed",
}


def duration(seconds: float) -> str:
    for unit, unit_s in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_s:
            return f"{seconds / unit_s:,.1f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 or not seconds else f"{seconds * 1000:.0f} ms"


def size(nbytes: int) -> str:
    for power, prefix in reversed(list(enumerate("kMGTPEZY", 1))):
        if nbytes >= 1000**power:
            return f"{nbytes / 1000**power:,.1f} {prefix}B"
    return counted(nbytes, "byte")


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def spelled_out(text: str) -> str:
    """With control characters as escapes: XML cannot hold them, and a terminal would obey them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def moment(at_s: float) -> str:
    return datetime.fromtimestamp(at_s, UTC).strftime("%Y-%m-%d %H:%M:%S")
