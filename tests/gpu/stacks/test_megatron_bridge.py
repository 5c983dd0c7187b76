"""Megatron-Bridge's `pretrain` on a GPU with no stand-in, killed and resumed. This has not been run."""

import pytest

from tests.gpu.card import needs

pytestmark = needs("megatron-bridge")


def _train(me, *args, **kwargs):
    from tests.stacks.megatron_bridge import calls

    return calls.train(*args, **kwargs)


def test_a_killed_run_goes_on_from_memory(launch, tmp_path):
    one_rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "NCCL_SOCKET_IFNAME": "lo"}
    one_rank |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    run = {"save": str(tmp_path), "load": str(tmp_path), "save_interval": 1}
    alone = launch.process(fresh=True, **one_rank).call(_train, 6)
    with pytest.raises(EOFError):
        launch.process(fresh=True, **one_rank).call(_train, 6, {"overlap": True}, {4: "kill"}, **run)

    resumed = launch.process(fresh=True, **one_rank).call(_train, 6, {"overlap": True}, **run)

    assert (resumed["start"], resumed["tiers"]) == (3, {"memory"})
    assert resumed["steps"] == {step: alone["steps"][step] for step in (4, 5, 6)}
