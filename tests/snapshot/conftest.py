import gc
import threading

import pytest

from mithril_ckpt.snapshot import backends, devices, self_check, sink
from tests.support.cuda_double import RuntimeDouble, build_driver_double


@pytest.fixture(scope="session")
def drivers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drivers")
    return {version: build_driver_double(folder, version) for version in (12000, 12080, 13000)}


@pytest.fixture
def gpu(request, drivers, monkeypatch):
    """A double, with small sizes so that modest tensors take several parts. Nothing is misused or leaks."""
    options = getattr(request, "param", {})
    if not options.get("real_sizes"):
        monkeypatch.setattr(devices, "STAGING_BYTES", 512 << 10)
        monkeypatch.setattr(backends, "PIN_BYTES", 768 << 10)
        monkeypatch.setattr(self_check, "MAPPING_BYTES", 256 << 10)
        monkeypatch.setattr(sink, "BOUNCE_BYTES", 256 << 10)
        monkeypatch.setattr(sink, "BOUNCE_BUFFERS", 2)
    monkeypatch.setenv("MITHRIL_CUDA", "1" if options.get("native", True) else "0")
    runtime = RuntimeDouble(drivers[options.get("version", 13000)])
    yield runtime
    for thread in threading.enumerate():
        if thread.name == "mithril pin":  # Until it ends, it keeps alive a copier that was not closed.
            thread.join()
    if runtime.count("live"):
        gc.collect()
    assert (runtime.count("misuse"), runtime.count("live")) == (0, 0)
