"""An output file or folder appears whole or not at all, and never replaces anything."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mithril_ckpt.errors import InvalidArgument, StorageError
from mithril_ckpt.storage.locations import canonical_setting
from mithril_ckpt.storage.retry import explain_os_error
from mithril_ckpt.storage.store import temporary_key

_NO_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP)


def local_path(given: str, name: str) -> Path:
    """Takes the spellings that a root may have, except for remote URLs."""
    path = canonical_setting(given, name)
    if not path.startswith("/"):
        raise InvalidArgument(f"{name} must be a path on this machine, not the URL {path}")
    return Path(path)


def _taken(out: Path) -> InvalidArgument:
    return InvalidArgument(
        f"{out} exists, and an export never overwrites. Remove it, or choose another name."
    )


@contextmanager
def publishing(out: Path, *, folder: bool) -> Iterator[Path]:
    """Yields a new folder, or the name for a file. An empty folder at `out` counts as free."""
    staging = Path(temporary_key(str(out.parent / out.name[:40])))
    try:
        if os.path.lexists(out):
            if not folder or not out.is_dir() or any(out.iterdir()):
                raise _taken(out)
            if out.is_mount() or out.samefile("."):
                raise InvalidArgument(f"{out} is in use as a mount or working folder. Name a folder in it.")
        staging.mkdir(parents=True)
        draft = staging if folder else staging / out.name
        yield draft
        file_mode = staging.stat().st_mode & 0o666
        for parent, _, names in os.walk(staging):
            for name in names:
                with suppress(PermissionError):  # Libraries that write through a temporary file leave 0600.
                    os.chmod(os.path.join(parent, name), file_mode)
                _sync(os.path.join(parent, name))
            _sync(parent)
        _move(draft, out)
        with suppress(PermissionError):
            _sync(str(out.parent))
    except OSError as error:
        cause, cure, transient = explain_os_error(error)
        raise StorageError(f"Cannot write {out}: {cause}. {cure}", transient=transient) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _move(draft: Path, out: Path) -> None:
    try:
        if draft.is_dir():
            return os.rename(draft, out)  # Fails unless `out` is absent or an empty folder.
        try:
            os.link(draft, out)
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            out.touch(exist_ok=False)
            os.rename(draft, out)
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
            raise _taken(out) from None
        raise


def _sync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # Some network mounts sync no folders.
            raise
    finally:
        os.close(fd)
