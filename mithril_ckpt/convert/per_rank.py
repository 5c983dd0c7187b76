"""An export notes which of its values were one rank's own, so that an import can mark them again.

The note is JSON text: a list of paths, with each key as text. It lies where readers of the format ignore it.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from mithril_ckpt.state.markers import PerRank

NOTE = "mithril_per_rank"
"""The name of a safetensors file's metadata, of a file in a DCP folder, or of a torch file's attribute."""


def note_of(paths: Iterable[Iterable[Any]]) -> str:
    return json.dumps(list(dict.fromkeys(tuple(map(str, path)) for path in paths)))


def paths_in(note: str | None) -> list[list[str]]:
    return [list(map(str, path)) for path in json.loads(note or "[]")]


def marked(value: Any, path: list[str]) -> Any:
    """`value`, changed in place where it can be, with what is at `path` in a `PerRank`."""
    if isinstance(value, PerRank):
        return value
    if not path or not isinstance(value, dict | list):
        return PerRank(value)
    for key in value if isinstance(value, Mapping) else range(len(value)):
        if str(key) == path[0]:
            value[key] = marked(value[key], path[1:])
    return value
