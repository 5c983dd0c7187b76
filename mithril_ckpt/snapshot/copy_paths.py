"""Says which copy paths this process would use."""

import warnings

from mithril_ckpt import _native
from mithril_ckpt.errors import CheckpointWarning
from mithril_ckpt.snapshot.copier import default_threads
from mithril_ckpt.snapshot.devices import Devices
from mithril_ckpt.snapshot.runtime import Runtime


def describe_copy_paths(runtime: Runtime | None = None) -> dict[str, str]:
    """A label and a line of text for the host, the build and each accelerator, whose self-check it runs."""
    runtime = runtime or Runtime()
    report = {
        "host copy": f"{_native.kernel()} with CRC32C, threads: {default_threads()}",
        "CUDA kernel": "built" if runtime.kernel_image() else "not built; reinstall with nvcc on PATH",
    }
    visible = runtime.visible_devices()
    if not visible:
        report["accelerators"] = "none that torch can use"
    for device in visible:
        devices = Devices(runtime)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", CheckpointWarning)  # The description carries the reason.
                text = devices.backend(device).description
            node = devices.numa_node(device)
            report[str(device)] = text if node is None else f"{text}, NUMA node {node}"
        except RuntimeError as error:
            report[str(device)] = f"unusable: {error}"
        finally:
            devices.close()
    return report
