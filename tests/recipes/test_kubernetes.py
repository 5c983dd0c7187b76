"""The manifest fits Kubernetes' schemas, and its commands survive the eviction of a pod."""

import os
from contextlib import ExitStack

import pytest
import yaml
from kubernetes_validate import ValidationError, validate
from kubernetes_validate.utils import latest_version

from tests.recipes.jobs import RECIPES, TRAIN, Log, assert_lost_nothing, container, only_when_long

MANIFEST = (RECIPES / "job.yaml").read_text()
OLDEST = "1.29"


def check(manifest, version):
    return [validate(resource, version, strict=True) for resource in yaml.safe_load_all(manifest)]


@pytest.mark.parametrize("version", [OLDEST, latest_version()])
def test_the_manifest_fits_the_schemas(version):
    assert len(check(MANIFEST, version)) == 2


@pytest.mark.parametrize(
    ("right", "wrong", "named"),
    [
        ("terminationGracePeriodSeconds", "terminationGracePeriod", "terminationGracePeriod"),
        ('value: "0"', "value: 0", "0 is not of type 'string'"),
        ("- name: agent\n          image", "- image", "'name' is a required property"),
        ("clusterIP", "clusterIp", "clusterIp"),
    ],
)
def test_a_broken_manifest_does_not(right, wrong, named):
    with pytest.raises(ValidationError, match=named):
        check(MANIFEST.replace(right, wrong), OLDEST)


class PodDouble:
    """Runs the manifest's containers, each in its own PID namespace, as one of two pods of one rank."""

    def __init__(self, stack, index, url, folder):
        self._stack, self._folder = stack, folder
        sockets = folder / f"sockets-{len(os.listdir(folder))}"
        sockets.mkdir()
        self._name = f"train-{index}"
        self._ours = {
            "/entrypoint.sh": RECIPES / "entrypoint.sh",
            "--nnodes=4": "--nnodes=2",
            "--nproc-per-node=8": "--nproc-per-node=1",
            "--node-rank=$(JOB_COMPLETION_INDEX)": f"--node-rank={index}",
            "--master-addr=train-0.train": "--master-addr=127.0.0.1",
            "train.py": TRAIN,
            "s3://bucket/run-7": url,
            "/sockets": sockets,
            "status.podIP": f"127.0.0.{2 + index}",
            "spec.nodeName": f"machine-{index}",
        }
        self._spec = list(yaml.safe_load_all(MANIFEST))[1]["spec"]["template"]["spec"]
        self.agent = self._start(self._spec["initContainers"][0], f"agent-{index}.log")
        self.start_trainer()

    def start_trainer(self):
        self.trainer = self._start(self._spec["containers"][0], "job.log", "--should-stop")

    def _start(self, spec, log, *more):
        command = ["env", f"MITHRIL_NODE={self._name}"]
        for variable in spec["env"]:
            value = variable.get("value") or variable["valueFrom"]["fieldRef"]["fieldPath"]
            command.append(f"{variable['name']}={self._ours.get(value, value)}")
        command += [self._ours.get(word, word) for word in spec["command"] + spec.get("args", [])]
        return self._stack.enter_context(container([*command, *more], self._folder / log))


@pytest.mark.long
@pytest.mark.timeout(900)
@only_when_long
def test_one_pod_is_evicted_and_replaced(root, tmp_path):
    log = Log(tmp_path / "job.log")
    with ExitStack() as stack:
        evicted, spared = (PodDouble(stack, index, root.url, tmp_path) for index in range(2))
        log.await_training()
        evicted.trainer.init.terminate()
        root.catch_up()
        assert evicted.trainer.status() == 143
        evicted.agent.init.terminate()
        assert evicted.agent.status() == 0
        assert spared.trainer.status() != 0  # Or Kubernetes would count its index as complete.

        spared.start_trainer()
        replacement = PodDouble(stack, 0, root.url, tmp_path)
        assert [replacement.trainer.status(), spared.trainer.status()] == [0, 0]
    assert_lost_nothing(log, tiers=["remote", "remote"])
