"""Optional libraries."""

from importlib import import_module

from mithril_ckpt.errors import CheckpointError


class _MissingExtra(CheckpointError, ImportError):
    pass


def require(library: str, purpose: str, *, is_extra: bool = True) -> None:
    """Each of our extras has the name of its library."""
    try:
        import_module(library)
    except ImportError as error:
        extra = f"Install the extra mithril-ckpt[{library}]: in a clone, pip install '.[{library}]'"
        cure = extra if is_extra else f"Install it: pip install {library}"
        raise _MissingExtra(
            f"{purpose} needs {library}, which cannot be imported ({error}). {cure}"
        ) from None
