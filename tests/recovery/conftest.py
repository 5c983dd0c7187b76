import pytest

from tests.support.agents import kill_agents


@pytest.fixture(scope="module")
def sockets(tmp_path_factory):
    """A socket folder of the module's own, so that every agent in it is one that its tests started."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MITHRIL_SOCKET_DIR", str(tmp_path_factory.mktemp("sockets")))
        yield
        kill_agents()
