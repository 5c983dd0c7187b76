"""Optional libraries."""

from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module

from mithril_ckpt.errors import CheckpointError


class _MissingExtra(CheckpointError, ImportError):
    pass


def import_torchao_for(names: Iterable[str]) -> None:
    """If it has any of these classes. That lists its tensor subclasses among torch's safe globals."""
    if any(name.startswith("torchao.") for name in names):
        with suppress(ImportError):
            import_module("torchao.quantization")
            import_module("torchao.optim")


def require(extra: str, purpose: str) -> None:
    """Each of these extras has the name of its library."""
    try:
        import_module(extra)
    except ImportError as error:
        raise _MissingExtra(
            f"{purpose} needs {extra}, which cannot be imported ({error}). "
            f"Install the extra mithril-ckpt[{extra}]: in a clone, pip install '.[{extra}]'"
        ) from None
