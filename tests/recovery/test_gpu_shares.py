"""What `mithril run` tells each rank about its GPU."""

from types import SimpleNamespace

import pytest
import torch

from mithril_ckpt.recovery.launcher import GroupShape, Launcher

UUIDS = ["GPU-8932f937", "GPU-1c5ba2d0"]


@pytest.fixture
def deal(monkeypatch):
    def deal(count, visible, nodes, ranks):
        def spawn(environment):
            environments.append(environment)
            return SimpleNamespace(pid=0, poll=lambda: 0)

        environments = []
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
        if visible is None:
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        assert Launcher(spawn, GroupShape(nodes - 1, 1, ranks)).run() == 0
        return environments

    return deal


def card_of(environment):
    visible = environment["CUDA_VISIBLE_DEVICES"].split(",")
    assert len(set(visible)) == len(visible)
    return visible[int(environment["LOCAL_RANK"])]


@pytest.mark.parametrize(
    ("count", "visible", "nodes", "ranks", "cards"),
    [
        (1, None, 3, 1, ["0", "0", "0"]),
        (1, "5", 2, 2, ["5", "5", "5", "5"]),
        (3, "7, 2,4", 2, 2, ["7", "2", "4", "7"]),
        (2, None, 2, 3, ["0", "1", "0", "1", "0", "1"]),
        (2, ",".join(UUIDS), 3, 1, [*UUIDS, UUIDS[0]]),
        (1, "3,-1,2", 2, 1, ["3", "3"]),
    ],
)
def test_too_few_gpus_are_shared_by_ranks_that_pass_for_hosts(
    deal, monkeypatch, count, visible, nodes, ranks, cards
):
    monkeypatch.setenv("NCCL_HOSTID", "the user's, the same for all")
    environments = deal(count, visible, nodes, ranks)
    assert len({environment["NCCL_HOSTID"] for environment in environments}) == len(cards)
    assert list(map(card_of, environments)) == cards
    assert all(environment["NCCL_SOCKET_IFNAME"] == "lo" for environment in environments)


def test_enough_gpus_are_not_shared(deal):
    environments = deal(5, "4,3,2,1,0", 2, 2)
    assert list(map(card_of, environments)) == ["4", "3", "2", "1"]
    assert not any({"NCCL_HOSTID", "NCCL_NET"} & environment.keys() for environment in environments)


def test_no_visible_gpu_stays_so(deal):
    environments = deal(0, "", 2, 2)
    assert [each["CUDA_VISIBLE_DEVICES"] + each["LOCAL_RANK"] for each in environments] == [
        "0",
        "1",
        "0",
        "1",
    ]


def test_the_watchdogs_of_the_script_s_own_groups_stay_armed(deal):
    assert not [name for each in deal(8, None, 2, 2) for name in each if name.startswith("TORCH_NCCL")]
