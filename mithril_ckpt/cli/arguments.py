"""The arguments that commands share, and how they are parsed. No torch."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from mithril_ckpt.admin.sources import command_sources, existing_root
from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.format.pieces import MAX_STEP
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.tiers.root import Root

RootArgument = Annotated[str, typer.Argument(metavar="ROOT", help="The run's folder or URL.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
StorageOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option",
        metavar="KEY=VALUE",
        help="An fsspec option, such as endpoint_url=URL; may be repeated. Secrets belong in the "
        "environment (AWS_SECRET_ACCESS_KEY), since other users can read a command line.",
    ),
]
LocalDirs = Annotated[
    list[str] | None,
    typer.Option(
        "--local-dir",
        metavar="FOLDER",
        help="A trainer's local_dir; may be repeated. Those of the agents within reach are found.",
    ),
]
StepOption = Annotated[
    str | None, typer.Option(metavar="N|PIN", help="A step's number or a pin's name; by default the newest.")
]
EpochOption = Annotated[int | None, typer.Option(min=1, help="The epoch, to reach a superseded step.")]


def parse_storage_options(pairs: Sequence[str] | None) -> dict[str, Any]:
    """A value is read as JSON if it can be, else as text. A dotted key nests: `config_kwargs.region_name`."""
    options: dict[str, Any] = {}
    for number, pair in enumerate(pairs or (), 1):
        key, equals, text = pair.partition("=")
        if not equals or "" in key.split("."):
            # Not quoted: it may be a secret.
            raise InvalidArgument(f"--storage-option number {number} is not of the form KEY=VALUE")
        *outer, last = key.split(".")
        level = options
        for name in outer:
            level = level.setdefault(name, {})
            if not isinstance(level, dict):
                raise InvalidArgument(f"--storage-option gives {name} both a value and keys of its own")
        try:
            level[last] = json.loads(text)
        except ValueError:
            level[last] = text
    return options


def parse_size(text: str, option: str) -> int:
    if match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower()):
        power = " kmgt".index(match[2] or " ")
        if nbytes := round(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return int(nbytes)
    raise InvalidArgument(f"{option} {text!r} is not a size. Write it like 500MB, 1.5GB or 2GiB.")


def parse_step(text: str | None) -> int | str | None:
    """A pin's name is never a number, so the two cannot be confused."""
    if text is None or not text.isdecimal():
        return text
    if len(text) > len(str(MAX_STEP)):
        raise InvalidArgument(f"{text[:40]} is too large to be a step")
    return int(text)


def open_root(root: str, storage_option: list[str] | None) -> Root:
    return existing_root(root, parse_storage_options(storage_option))


def open_sources(root: str, storage_option: list[str] | None, local_dir: list[str] | None = None) -> Sources:
    return command_sources(root, parse_storage_options(storage_option), local_dir or ())
