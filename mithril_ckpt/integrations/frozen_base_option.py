"""The adapters' `frozen_base` option."""

from typing import Any, Literal

from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.state.markers import FrozenBase

FrozenBaseOption = bool | Literal["fingerprint"]


def checked_frozen_base(option: FrozenBaseOption) -> FrozenBaseOption:
    if not isinstance(option, bool) and not (isinstance(option, str) and option == "fingerprint"):
        shown = repr(option) if isinstance(option, str | int | None) else f"a {type(option).__name__}"
        raise InvalidArgument(
            "frozen_base must be False, True to store the frozen parameters once, or 'fingerprint' not to "
            f"store them at all; not {shown}"
        )
    return option


def refuse_under_zero_3(option: FrozenBaseOption) -> None:
    if option:
        raise InvalidArgument(
            f"frozen_base={option!r} does not work with ZeRO-3, which partitions the frozen parameters too. "
            "Leave it out, or use ZeRO-2."
        )


def as_declared(model: Any, option: FrozenBaseOption) -> Any:
    """What stands for the model in the state."""
    return FrozenBase(model, store=option is True) if option else model
