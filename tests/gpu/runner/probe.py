"""Writes what the report says of the machine to a JSON file: `python -m tests.gpu.runner.probe FILE`."""

import faulthandler
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from mithril_ckpt.snapshot.copier import describe_copy_paths
from mithril_ckpt.tiers.shared_memory import available_bytes


def driver_version():
    """None where there is no NVIDIA driver, or it has no card."""
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, timeout=20).partition("\n")[0] or None
    return None


def card(index):
    properties = torch.cuda.get_device_properties(index)
    capability = f"{properties.major}.{properties.minor}"
    return {"name": properties.name, "memory_bytes": properties.total_memory, "capability": capability}


def describe():
    has_nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
    return {
        "cards": [card(i) for i in range(torch.cuda.device_count())] if torch.cuda.is_available() else [],
        "driver": driver_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None,
        "cores": len(os.sched_getaffinity(0)),
        "free_memory_bytes": available_bytes(),
        "free_disk_bytes": shutil.disk_usage(tempfile.gettempdir()).free,
    }


if __name__ == "__main__":
    faulthandler.register(signal.SIGURG)
    path, machine = Path(sys.argv[1]), describe()
    path.write_text(json.dumps(machine))  # The self-check is the first thing that could crash or hang.
    path.write_text(json.dumps(machine | {"copy_paths": describe_copy_paths()}))
