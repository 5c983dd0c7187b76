"""Runs one job in namespaces of its own: its network, its processes and its files all end with it."""

import ctypes
import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from benchmarks.rig.job import Failed, Job, Setup, Size
from benchmarks.rig.services import LAUNCHER_PORTS
from mithril_ckpt.wire.channel import raise_descriptor_limit

_UNSHARE = ["unshare", *["--map-root-user"] * bool(os.geteuid()), "--net", "--pid", "--mount-proc"]
_SIOCSIFFLAGS, _IFF_UP, _PR_SET_PDEATHSIG = 0x8914, 1, 1
_libc = ctypes.CDLL(None, use_errno=True)


def is_allowed():
    return not subprocess.run([*_UNSHARE, "--fork", "true"], capture_output=True).returncode


def most_threads():
    return int(Path("/proc/sys/kernel/pid_max").read_text()) - 800


def measure(size, **options):
    """A job's `phases`, as far as it got, and its `failure`. However this ends, the kernel kills the job."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("MITHRIL_")}
    with tempfile.TemporaryDirectory(prefix="mithril-rig-") as folder:
        env |= {
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "MITHRIL_SOCKET_DIR": f"{folder}/sockets",
            "MITHRIL_START_AGENT": "0",
            "MITHRIL_COPY_THREADS": "1",
            "MITHRIL_LINGER": "3600",
            "MALLOC_ARENA_MAX": "1",
            "OMP_NUM_THREADS": "1",
            "TORCH_CPP_LOG_LEVEL": "ERROR",
            "RIG_MOST_THREADS": str(most_threads()),  # The namespace has a limit of its own.
        }
        setup = json.dumps(Setup(size, folder, **options))
        done = subprocess.run(
            [*_UNSHARE, "--kill-child", sys.executable, "-m", __name__, setup],
            env=env,
            stdout=subprocess.PIPE,
            preexec_fn=lambda: _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    if done.returncode:
        return {"phases": {}, "failure": f"the rig ended with status {done.returncode}"}
    return json.loads(done.stdout)


def _drive(size, *rest):
    if os.getpid() != 1:
        sys.exit("This runs only in the namespaces that `python -m benchmarks.rig` makes.")
    setup = Setup(Size(*size), *rest)
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    with suppress(OSError):  # These are the namespace's own. All nodes share its one address.
        Path("/proc/sys/net/ipv4/ip_local_port_range").write_text(f"{LAUNCHER_PORTS.stop} 65535")
        Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("0")
    if _libc.mount(b"rig", setup.folder.encode(), b"tmpfs", 0, None):
        raise OSError(ctypes.get_errno(), f"cannot mount a tmpfs on {setup.folder}")
    raise_descriptor_limit()
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    job, failure = Job(setup), None
    try:
        job.run(lambda phase, seconds: print(f"  {phase}: {seconds:.1f} s", flush=True))
    except Failed as error:
        failure = str(error)
    with results:
        json.dump({"phases": job.costs(), "failure": failure}, results)
    os._exit(0)


if __name__ == "__main__":
    _drive(*json.loads(sys.argv[1]))
