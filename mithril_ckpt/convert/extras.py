"""Optional libraries."""

from importlib import import_module

from mithril_ckpt.errors import CheckpointError


class _MissingExtra(CheckpointError, ImportError):
    pass


def require(extra: str, purpose: str) -> None:
    """Each of these extras has the name of its library."""
    try:
        import_module(extra)
    except ImportError as error:
        raise _MissingExtra(
            f"{purpose} needs {extra}, which cannot be imported ({error}). "
            f"Install the extra mithril-ckpt[{extra}]: in a clone, pip install '.[{extra}]'"
        ) from None
