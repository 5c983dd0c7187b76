"""Nodes in network namespaces of their own, with a control network and a data network that can be cut."""

import ctypes
import os
import shutil
import subprocess

import pytest

_CLONE_NEWNET = 0x40000000


def _enter(pid):
    """With this thread, and those that it starts."""
    with open(f"/proc/{pid}/ns/net") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "setns")


def _ip(pid, *commands):
    script = "\n".join(commands)
    subprocess.run(
        ["nsenter", f"--target={pid}", "--net", "ip", "-batch", "-"], input=script, text=True, check=True
    )


def enter_own_node():
    if pid := os.environ.get("TEST_NODE_NAMESPACE"):
        _enter(pid)


def cut_this_node():
    _ip(os.environ["TEST_SWITCH_NAMESPACE"], f"link set {os.environ['TEST_DATA_PORT']} nomaster")


class Network:
    """Packets across a cut vanish, as they do behind a dead switch."""

    SWITCH = "10.1.0.254"

    def __init__(self, nodes):
        if (
            not shutil.which("ip")
            or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode
        ):
            pytest.skip("this needs root and iproute2")
        self._holders = []
        self._switch, *self._nodes = (self._namespace() for _ in range(nodes + 1))
        bridges = [f"link add name {name} up type bridge" for name in ("control", "data", "island")]
        _ip(self._switch, "link set lo up", *bridges, f"address add {self.SWITCH}/24 dev control")
        for node, pid in enumerate(self._nodes):
            for number, name in enumerate(("control", "data"), 1):
                port = f"link add name {name}{node} up master {name} type veth peer name {name} netns {pid}"
                _ip(self._switch, port)
                own = f"address add 10.{number}.0.{node + 1}/24 dev {name}"
                _ip(pid, "link set lo up", own, f"link set {name} up")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for holder in self._holders:
            with holder:
                holder.kill()

    def enter_switch(self):
        _enter(self._switch)

    def environment(self, node):
        return {
            "TEST_NODE_NAMESPACE": str(self._nodes[node]),
            "TEST_SWITCH_NAMESPACE": str(self._switch),
            "TEST_DATA_PORT": f"data{node}",
            "MITHRIL_HOST": f"10.2.0.{node + 1}",
            "GLOO_SOCKET_IFNAME": "data",
        }

    def cut(self, *nodes):
        """They still reach each other."""
        _ip(self._switch, *(f"link set data{node} master island" for node in nodes))

    def mend(self, node):
        _ip(self._switch, f"link set data{node} master data")

    def _namespace(self):
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        self._holders.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        self._holders[-1].stdout.readline()
        return self._holders[-1].pid
