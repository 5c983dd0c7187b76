"""Roots that are legal names, and almost surely not the place that was meant.

What is returned quotes only the few characters at fault, since a mangled URL may hold a password.
"""

import re
import unicodedata

_PROTOCOLS = (
    "s3[an]?|r2|gc?s|gcp|az|azure|abfss?|wasbs?|adl|oci|oss|cos|tos|lakefs|hf|dbfs|(web)?hdfs"
    "|s?ftp|ssh|smb|https?|file"
)
# What is left of "s3://" once it has been through a path function. A folder named "gs:128" is not that.
# Nor is "data=s3:/b", which is how Hydra names a folder after a setting.
_URL_START = re.compile(rf"(?<![\w.=-])({_PROTOCOLS})\s*:[/\\]", re.IGNORECASE)
_NO_SLASHES = re.compile(r"(?<![\w.=-])s3a?:", re.IGNORECASE)
_MISTYPED_START = re.compile(r"^[^\w/.~]*(s3a?|gc?s|az|abfss?);?//|://", re.IGNORECASE)
_QUOTES = "\"'`\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb"


def in_folder(given: str, path: str, new_names: list[str]) -> str | None:
    """What is suspect about the folder `given`. `new_names` are the last parts of its real `path`."""
    if found := (
        _URL_START.search(_as_it_looks(path) + "/")
        or _NO_SLASHES.search(_as_it_looks("/".join(new_names)))  # A mount point may be named "s3:bucket".
        or _MISTYPED_START.search(_as_it_looks(given))
    ):
        return (
            f"holds {found[0]!r} like a URL, but would be a folder on this machine. Write a URL as "
            "protocol://bucket/run with nothing around it, and keep it away from pathlib and os.path."
        )
    # Not the names of folders that exist, above the run: somebody chose those.
    blank = [name for name in path.split("/") if name and all(map(_is_unseen, name))]
    return _stray_character([*blank, *new_names]) or _in_quotes(path)


def in_url(url: str) -> str | None:
    """What is suspect about a canonical URL."""
    path = url.partition("://")[2]
    key = path.partition("/")[2]
    if found := _URL_START.search(key + "/") or _NO_SLASHES.search(key):
        return f"holds {found[0]!r} inside its path, as when one URL is joined to another. Give one URL."
    if path[-1] in _QUOTES and not any(quote in path[:-1] for quote in _QUOTES):
        return f"ends with the quote {path[-1]}. Remove it."
    return _stray_character([name for name in path.split("/") if name]) or _in_quotes(path)


def _stray_character(names: list[str]) -> str | None:
    for name in names:
        for character, edge in ((name[-1], "ends"), (name[0], "starts")):
            if _is_unseen(character):
                return f"has a part that {edge} with {character!a}, and so names another place. Strip it."
    return None


def _in_quotes(path: str) -> str | None:
    if path[-1] in _QUOTES and any(f"/{quote}" in path for quote in _QUOTES):
        return f"is in quotes ({path[-1]}), which would become part of its name. Remove them."
    return None


def _is_unseen(character: str) -> bool:
    return character.isspace() or unicodedata.category(character) == "Cf"


def _as_it_looks(text: str) -> str:
    """Without zero-width marks, and with full-width letters and colons as plain ones."""
    return "".join(c for c in unicodedata.normalize("NFKC", text) if unicodedata.category(c) != "Cf")
