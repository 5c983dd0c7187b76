import pytest

_CALLS = "tests.stacks.megatron_bridge.calls"


@pytest.fixture(scope="session")
def call(zygote):
    """`call(name, world, ...)` runs that function of calls.py on each rank."""
    # In parts, since each has a time limit and the whole is slow on a busy machine.
    zygote.load("transformers.modeling_utils", "modelopt.torch", "megatron.training", "megatron.energon")
    return lambda name, *args, **kwargs: zygote.launcher(_CALLS, name)(*args, **kwargs)


@pytest.fixture(scope="session")
def train(call):
    return lambda *args, **kwargs: call("train", 2, *args, **kwargs)
