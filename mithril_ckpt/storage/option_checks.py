"""Checks that `storage_options` are plain JSON, since they are sent to the agent."""

import math
import os
from collections.abc import Mapping
from typing import Any

from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.storage import aws_files

_MAX_OPTION_DEPTH = 16


def with_fsspec_config(url: str, given: Mapping[str, Any] | None) -> dict[str, Any]:
    options = checked_options(given)
    if url.startswith("/"):
        return options
    from fsspec.config import conf

    return checked_options(conf.get(url.partition(":")[0], {}) | options)


def checked_options(given: Mapping[str, Any] | None) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise InvalidArgument(f"storage_options must be a dict, not {type(given).__name__}.")
    checked: dict[str, Any] = _plain(dict(given or {}), "storage_options", 0)
    for name in ("client_kwargs", "config_kwargs", "s3_additional_kwargs", aws_files.OPTION):
        if not isinstance(checked.get(name) or {}, dict):
            raise InvalidArgument(f"storage_options[{name!r}] must be a dict.")
    config = checked.get("config_kwargs") or {}
    for name, kind in (("s3", dict), ("connect_timeout", int | float), ("read_timeout", int | float)):
        if not isinstance(config.get(name), kind | None):
            wanted = "a dict" if kind is dict else "a number of seconds"
            raise InvalidArgument(f"storage_options['config_kwargs'][{name!r}] must be {wanted}.")
    return checked


def _plain(value: object, place: str, depth: int) -> Any:
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, os.PathLike):
        return os.path.abspath(os.fsdecode(value))
    if depth < _MAX_OPTION_DEPTH:
        if isinstance(value, list | tuple):
            return [_plain(item, f"{place}[{index}]", depth + 1) for index, item in enumerate(value)]
        if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
            return {name: _plain(item, f"{place}[{name!r}]", depth + 1) for name, item in value.items()}
    raise InvalidArgument(
        f"{place} ({type(value).__name__}) cannot be sent to the agent as JSON. "
        "Use strings, finite numbers, lists, and dicts with string keys."
    )
