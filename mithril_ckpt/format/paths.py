"""Where each object of a run lives, relative to its root. Every folder is a Zarr group or array."""

import re
from contextlib import suppress
from urllib.parse import quote, unquote

from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.format.pieces import MAX_STEP, SnapshotId
from mithril_ckpt.format.records import MAX_EPOCH

NODE = "zarr.json"
PROBE = "probe"  # Only ever as an unfinished write.
EPOCHS, COMMITS, PINS, SNAPSHOTS, EVENTS = GROUPS = ("epochs", "commits", "pins", "snapshots", "events")
SHARED = "shared"  # A group that only a run with shared parts has.
TOKENIZERS = "tokenizers"  # And one that only a run with a tokenizer has.
DAMAGE_MARK = "damaged"  # In a shared part's folder.

_NUMBER = r"(0|[1-9][0-9]{0,18})"
_SNAPSHOT = re.compile(rf"e{_NUMBER}-g{_NUMBER}-s{_NUMBER}")
_RANK = re.compile(rf"rank-{_NUMBER}")
_NOTICE = re.compile(r"retiring-[0-9a-f]{16}")
_POSTER = re.compile(r"by-([0-9a-f]{16})-([1-9][0-9]{0,8})")
_NOTICE_KEY = re.compile(rf"{_NOTICE.pattern}/(zarr\.json|{_POSTER.pattern})")
_PART = re.compile(r"[0-9a-f]{64}(?:-[1-9][0-9]?)?")
_USE = re.compile(rf"rank-{_NUMBER}/uses-({_PART.pattern})")
_IN_PIECE = rf"zarr\.json|manifest\.json|(c/|stored-|seat-){_NUMBER}"
_WRITTEN = re.compile(rf"{_NOTICE_KEY.pattern}|{_USE.pattern}|zarr\.json|rank-{_NUMBER}/({_IN_PIECE})")
_WRITTEN_IN_PART = re.compile(rf"{_NOTICE_KEY.pattern}|zarr\.json|{DAMAGE_MARK}|c/{_NUMBER}")
_PAGE = re.compile(rf"e{_NUMBER}-([0-9a-f]{{16}})")
_SERVING = re.compile(rf"{EPOCHS}/{_NUMBER}/serving-{_NUMBER}/zarr\.json")
_MAX_PIN_BYTES = 200


def _name(snapshot: SnapshotId) -> str:
    return f"e{snapshot.epoch}-g{snapshot.generation}-s{snapshot.step}"


def claim(epoch: int) -> str:
    return f"{EPOCHS}/{epoch}/{NODE}"


def closing(epoch: int) -> str:
    return f"{EPOCHS}/{epoch}/closed/{NODE}"


def serving(epoch: int, generation: int) -> str:
    return f"{EPOCHS}/{epoch}/serving-{generation}/{NODE}"


def commit(snapshot: SnapshotId) -> str:
    return f"{COMMITS}/{_name(snapshot)}/{NODE}"


def pin(name: str) -> str:
    if not isinstance(name, str) or not name or name.isdecimal() or not name.isprintable():
        raise InvalidArgument(f"a pin's name must be printable text that is not a step number, not {name!r}")
    quoted = quote(name, safe="")
    if len(quoted) > _MAX_PIN_BYTES:
        raise InvalidArgument(f"the pin name {name!r} is over {_MAX_PIN_BYTES} bytes when quoted; shorten it")
    # The prefix keeps names that Zarr reserves, such as ".." and "__x", legal.
    return f"{PINS}/pin-{quoted}/{NODE}"


def page(epoch: int, token: str) -> str:
    return f"{EVENTS}/e{epoch}-{token}/{NODE}"


def snapshot_folder(snapshot: SnapshotId) -> str:
    return f"{SNAPSHOTS}/{_name(snapshot)}"


def piece_folder(snapshot: SnapshotId, rank: int) -> str:
    return f"{snapshot_folder(snapshot)}/rank-{rank}"


def stored_mark(snapshot: SnapshotId, first_rank: int, ranks: int) -> str:
    """A rescue has seen the receipts of this many ranks, or of as many as there are."""
    return f"{piece_folder(snapshot, first_rank)}/stored-{ranks}"


def seat(snapshot: SnapshotId, number: int) -> str:
    """Names a node that is to commit a rescued step."""
    return f"{piece_folder(snapshot, 0)}/seat-{number}"


def part_folder(part: str) -> str:
    """`part` is a shared part's name, and a number if it had to be stored a second time."""
    return f"{SHARED}/{part}"


def name_in(part: str) -> str:
    return part.partition("-")[0]


def use(snapshot: SnapshotId, rank: int, part: str) -> str:
    """Stands in a piece's folder, so that a listing shows which shared parts are needed."""
    return f"{piece_folder(snapshot, rank)}/uses-{part}"


def parse_use(key: str) -> str | None:
    """The shared part that a key in a snapshot's folder holds on to, if it is such a key."""
    match = _USE.fullmatch(key.split("/", 2)[-1])
    return match[2] if match else None


def is_part(name: str) -> bool:
    return _PART.fullmatch(name) is not None


def tokenizer_folder(name: str) -> str:
    return f"{TOKENIZERS}/{name}"


def is_tokenizer(name: str) -> bool:
    return is_part(name) and name_in(name) == name


def notice(doomed: SnapshotId | str, token: str, poster: tuple[str, int] | None = None) -> str:
    """Stands in a snapshot or a shared part while its `poster`, a machine and a pid, may be deleting it.

    Earlier releases name no poster. They wait for a notice of either form, and delete only that one.
    """
    name = f"by-{poster[0]}-{poster[1]}" if poster else NODE
    folder = part_folder(doomed) if isinstance(doomed, str) else snapshot_folder(doomed)
    return f"{folder}/retiring-{token}/{name}"


def is_notice(name: str) -> bool:
    return _NOTICE.fullmatch(name) is not None


def is_notice_key(key: str) -> bool:
    """Whether a key in a snapshot's or a shared part's folder is a notice that has been posted."""
    return _NOTICE_KEY.fullmatch(key.split("/", 2)[-1]) is not None


def parse_poster(notice_key: str) -> tuple[str, int] | None:
    match = _POSTER.fullmatch(notice_key.rpartition("/")[2])
    return (match[1], int(match[2])) if match else None


def parse_snapshot(name: str) -> SnapshotId | None:
    match = _SNAPSHOT.fullmatch(name)
    if not match or not parse_epoch(match[1]) or max(int(match[2]), int(match[3])) > MAX_STEP:
        return None
    return SnapshotId(*map(int, match.groups()))


def parse_epoch(name: str) -> int | None:
    return int(name) if re.fullmatch(_NUMBER, name) and 0 < int(name) < MAX_EPOCH else None


def parse_rank(name: str) -> int | None:
    match = _RANK.fullmatch(name)
    return int(match[1]) if match else None


def parse_page(name: str) -> tuple[int, str] | None:
    match = _PAGE.fullmatch(name)
    return (int(match[1]), match[2]) if match else None


def parse_serving(key: str) -> tuple[int, int] | None:
    match = _SERVING.fullmatch(key)
    return (int(match[1]), int(match[2])) if match else None


def parse_pin(name: str) -> str | None:
    with suppress(InvalidArgument):
        if pin(text := unquote(name[4:])) == f"{PINS}/{name}/{NODE}":
            return text
    return None


def written_by_engine(key_in_snapshot: str) -> bool:
    """Whether a key below a snapshot's folder is one of ours, and so may be deleted."""
    return _WRITTEN.fullmatch(key_in_snapshot) is not None


def written_in_part(key_in_part: str) -> bool:
    """The same, below a shared part's folder."""
    return _WRITTEN_IN_PART.fullmatch(key_in_part) is not None
