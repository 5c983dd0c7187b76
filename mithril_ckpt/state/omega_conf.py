"""OmegaConf's containers, to and from plain data. Only a process that meets one imports the library."""

import sys
from collections import defaultdict
from typing import Any

_FLAGS = ("struct", "readonly")


def is_config(value: Any) -> bool:
    library = sys.modules.get("omegaconf")
    return library is not None and isinstance(value, library.Container)


def describe(config: Any) -> dict[str, Any]:
    from omegaconf import OmegaConf

    # A part of a larger config may refer to the rest, which is not saved with it.
    content = OmegaConf.to_container(config, resolve=config._get_parent() is not None)
    flags = {flag: config._get_flag(flag) for flag in _FLAGS}
    return {"content": content, "flags": flags, "cache": dict(OmegaConf.get_cache(config))}


def create(described: dict[str, Any]) -> Any:
    from omegaconf import OmegaConf

    config = OmegaConf.create(described["content"])
    OmegaConf.set_cache(config, defaultdict(dict, described["cache"]))  # What `${now:}` and its kin gave.
    OmegaConf.set_struct(config, described["flags"]["struct"])
    OmegaConf.set_readonly(config, described["flags"]["readonly"])
    return config


def fill(live: Any, saved: Any) -> None:
    """In place, and only where they differ, so that a structured config keeps its types."""
    from omegaconf import OmegaConf

    _fill(live, OmegaConf.to_container(saved))
    OmegaConf.set_cache(live, OmegaConf.get_cache(saved))


def _fill(live: Any, content: Any) -> None:
    from omegaconf import DictConfig, OmegaConf, open_dict, read_write

    old: Any = OmegaConf.to_container(live)
    with read_write(live), open_dict(live):
        if not isinstance(live, DictConfig):
            if repr(old) != repr(content):
                live.clear()
                live.extend(content)
            return
        for key in old.keys() - content.keys():
            del live[key]
        for key, value in content.items():
            if isinstance(value, dict | list) and type(old.get(key)) is type(value):
                _fill(live[key], value)
            elif key not in old or repr(old[key]) != repr(value):
                live[key] = value
