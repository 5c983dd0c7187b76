"""The lines of tests/fixtures/api.txt that a module's exports make."""

import inspect
import re
from pathlib import Path

import mithril_ckpt as mc

PINNED = Path(__file__).parents[1] / "fixtures" / "api.txt"
# These import their stack, so they are checked in its environment.
APART = tuple(f"mithril_ckpt.integrations.{name}." for name in ("megatron", "megatron_bridge", "torchtitan"))


def parameters_of(name, function):
    """A line each, so that adding a keyword breaks nothing."""
    yield name
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        if parameter.name != "self":
            yield f"{name}({place}: {parameter.name}{default})"


def exports_of(module):
    for export in module.__all__:
        name, value = f"{module.__name__}.{export}", getattr(module, export)
        if inspect.isfunction(value):
            yield from parameters_of(name, value)
        elif issubclass(value, BaseException):
            yield from (f"{name} is {base.__name__}" for base in value.__mro__[1:-2])
        elif config := vars(value).get("Config"):  # torchtitan builds the class from that.
            yield from (f"{name}.Config.{field}" for field in inspect.get_annotations(config))
        else:
            yield from [name] if value is mc.SaveHandle else parameters_of(name, value)
            # The members of a framework's subclass are the framework's hooks.
            for member, item in vars(value).items() if module is mc or value.__base__ is object else ():
                if not member.startswith("_"):
                    full = f"{name}.{member}"
                    yield from parameters_of(full, item) if callable(item) else [full]


def meaning(lines):
    """A new keyword moves `**options` along, which no caller can tell."""
    return sorted(re.sub(r"\(\d+: (options|kwargs)\)", r"(\1)", line) for line in lines)


def assert_pinned(module):
    pinned = [line for line in PINNED.read_text().splitlines() if line.startswith(f"{module.__name__}.")]
    assert meaning(exports_of(module)) == meaning(pinned)
