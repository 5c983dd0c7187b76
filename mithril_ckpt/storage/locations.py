"""From the root that a user gives to its one spelling, and to the store behind it."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from mithril_ckpt.errors import InvalidArgument, StorageError, warn
from mithril_ckpt.format import paths
from mithril_ckpt.storage import mistyped_roots
from mithril_ckpt.storage.credentials import with_absolute_paths, with_aws_environment, with_google_key_file
from mithril_ckpt.storage.disk import DiskStore
from mithril_ckpt.storage.option_checks import checked_options, with_fsspec_config
from mithril_ckpt.storage.store import Store

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+._-]*)://(.*)", re.DOTALL)
_CHAINED = re.compile(r"[A-Za-z][\w+.-]*(://.*)?::[A-Za-z][\w+.-]*(://|::)")
_PASSWORD = re.compile(r"[^/@:\[]*:(?!\d+/)[^@]*@")
_BUCKET = re.compile(r"[A-Za-z0-9._-]{1,255}")
_ALIASES = {"s3a": "s3", "gcs": "gs", "ssh": "sftp", "local": "file"}
# What these hold, or have cached, exists in one process only.
_IN_PROCESS = {
    *("memory", "data", "reference", "dask", "pyscript", "dir", "generic", "asyncwrapper", "async_wrapper"),
    *("simplecache", "filecache", "blockcache", "cached", "zip", "tar", "libarchive"),
}
_LOCAL_TIER = re.compile(r"[0-9a-f]{32}-[0-9a-f]{12}")


def canonical(root: str | os.PathLike[str]) -> str:
    """The one spelling of `root`: an absolute path with links resolved, or a URL with no trailing slash.

    A folder that is a near miss is refused here; a URL by `open_store`, which can look for a run there.
    """
    if not isinstance(root, str | os.PathLike):
        raise InvalidArgument(f"The root must be a path or a URL, not {type(root).__name__}.")
    text = os.fsdecode(root)
    if not text.strip() or "\0" in text:
        raise InvalidArgument("The root is empty or holds a NUL character. Give a folder or a URL.")
    if _CHAINED.match(text):
        raise InvalidArgument("The root is a chained URL (a::b). Give the URL of the storage itself.")
    if match := _URL.fullmatch(text):
        protocol, text = _ALIASES.get(match[1].lower(), match[1].lower()), match[2]
        if protocol != "file":
            return _remote_url(protocol, text)
        path = _file_url(text)
    else:
        path = _file_url(text.removeprefix("file:")) if text.startswith("file:/") else _real_path(text)
    if (flaw := mistyped_roots.in_folder(text, path, _new_names(path))) and not os.path.isfile(path):
        _refuse_unless_in_use(DiskStore(path), flaw)
    return path


def canonical_setting(given: str | os.PathLike[str], name: str) -> str:
    """Like `canonical`, for a place that is not a root. Errors call it `name`."""
    try:
        return canonical(given)
    except InvalidArgument as error:
        raise InvalidArgument(str(error).replace("The root", name)) from None


def local_folder(given: str | os.PathLike[str], name: str) -> str:
    """Like `canonical_setting`, for one that cannot be a URL."""
    folder = canonical_setting(given, name)
    if not folder.startswith("/"):
        raise InvalidArgument(f"{name} must be a folder on this node, not {folder}")
    return folder


def open_store(
    root: str | os.PathLike[str],
    storage_options: Mapping[str, Any] | None = None,
    timeout_s: float | None = None,
) -> Store:
    """The store at `root`. Nothing is read, written or connected to until it is used, bar a near miss."""
    url = canonical(root)
    store = store_at(url, with_fsspec_config(url, storage_options), timeout_s)
    if not url.startswith("/") and (flaw := mistyped_roots.in_url(url)):
        _refuse_unless_in_use(store, flaw)
    return store


def store_at(
    url: str, storage_options: Mapping[str, Any] | None = None, timeout_s: float | None = None
) -> Store:
    """The store at a canonical `url`. Opening it makes no call on that place, which may be a hung mount."""
    options = checked_options(storage_options)
    if url.startswith("/"):
        return DiskStore(url)
    from mithril_ckpt.storage.bucket import BucketStore

    return BucketStore(url, options, timeout_s)


def portable_options(url: str, storage_options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Plain JSON options with which a process in any folder reaches `url` as this one does.

    They take in this process's fsspec configuration and AWS variables, so they may hold secrets: pass them
    over the agent's socket only, never on a command line or in a file.
    """
    url = canonical(url)
    options: dict[str, Any] = with_absolute_paths(with_fsspec_config(url, storage_options))
    if url.startswith("gs://"):
        return with_google_key_file(options)
    return with_aws_environment(options) if url.startswith("s3://") else options


def _new_names(path: str) -> list[str]:
    """The last part of `path`, and those above it that do not exist yet."""
    parent, name = os.path.split(path)
    if not name:
        return []
    return [name] if os.path.lexists(parent) else [*_new_names(parent), name]


def _refuse_unless_in_use(store: Store, flaw: str) -> None:
    """A run that is at a near miss already must go on. An empty folder is none: scripts make those."""
    try:
        names = store.children("")
    except StorageError as error:
        cause = " (It could not be listed, so it is not known whether a run is there already.)"
        raise InvalidArgument(f"The root {flaw}{cause}") from error
    if not any(name in (paths.EPOCHS, paths.COMMITS) or _LOCAL_TIER.fullmatch(name) for name in names):
        raise InvalidArgument(f"The root {flaw}")
    problem = flaw.rpartition(". ")[0]
    warn(f"{store.url!r} is used because it holds checkpoints already, though its name {problem}.")


def _real_path(path: str) -> str:
    expanded = os.path.expanduser(path)
    if expanded.startswith("~"):
        raise InvalidArgument(f"The root {path} names an unknown user's home. Give the full path.")
    try:
        return os.path.realpath(expanded)
    except OSError as error:
        raise InvalidArgument(f"Cannot resolve the root {path}: {error}. Give the full path.") from error


def _file_url(rest: str) -> str:
    path = rest.removeprefix("localhost") if rest.startswith("localhost/") else rest
    decoded = unquote(path, errors="surrogateescape")
    if not decoded or "\0" in decoded:
        raise InvalidArgument("The root is a file:// URL with no usable path. Give a folder.")
    # `Path.as_uri` escapes and f"file://{path}" does not; only a folder that exists can tell them apart.
    literal = _real_path(path)
    escape = literal.find("%")
    if escape >= 0 and os.path.lexists(literal[:escape] + literal[escape:].partition("/")[0]):
        return literal
    return _real_path(decoded)


def _remote_url(protocol: str, rest: str) -> str:
    # Until this check has passed, the URL is not fit to be quoted.
    if _PASSWORD.match(rest) or re.search(r"\?.*=", rest):
        raise InvalidArgument(
            f"The {protocol}:// root holds a password or a query. Put credentials in storage_options."
        )
    if protocol in _IN_PROCESS:
        raise InvalidArgument(
            f"A {protocol}:// root lives in one process, and the agent that writes checkpoints is another. "
            "Use a folder or a bucket."
        )
    if protocol in ("http", "https"):
        raise InvalidArgument(
            f"An {protocol}:// root cannot be written to. For an S3 service write s3://bucket/run, and put "
            "the server's address in storage_options['endpoint_url']."
        )
    parts = [part for part in rest.split("/") if part]
    if not parts or "." in parts or ".." in parts:
        raise InvalidArgument(
            f"The root {protocol}://{rest} must name a bucket or host, then a path with no '.' or '..' part."
        )
    if protocol == "s3":
        if not _BUCKET.fullmatch(parts[0]):
            raise InvalidArgument(
                "The s3:// root does not start with a bucket name. Write s3://bucket/run, and put the "
                "server's address in storage_options['endpoint_url']."
            )
        return "s3://" + "/".join(parts)
    import fsspec

    if protocol not in fsspec.available_protocols() and protocol not in fsspec.registry:
        raise InvalidArgument(
            f"The root's protocol {protocol}:// is unknown. Check its spelling, or install its fsspec plugin."
        )
    return f"{protocol}://{'/' * rest.startswith('/')}{'/'.join(parts)}"
