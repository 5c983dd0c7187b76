import errno
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from mithril_ckpt import _native
from mithril_ckpt.errors import InvalidArgument, OutOfMemory
from mithril_ckpt.tiers import shared_memory as module
from mithril_ckpt.tiers.shared_memory import Region, available_bytes, require_memory

MIB, GIB = 1 << 20, 1 << 30


def is_mapped(address):
    return any(
        line.startswith(f"{address:x}-") and "mithril-slot" in line
        for line in Path("/proc/self/maps").read_text().splitlines()
    )


@pytest.mark.parametrize("old_kernel", [False, True])
@pytest.mark.parametrize("nbytes", [0, 2 * MIB, 130 * MIB])
def test_every_page_is_reserved_zeroed_and_shared(nbytes, old_kernel, monkeypatch):
    if old_kernel:
        monkeypatch.setattr(module, "_MADV_COLLAPSE", 9999)
        monkeypatch.setattr(module, "_MADV_POPULATE_READ", 9999)
    region = Region.allocate(nbytes, numa_node=0)
    reader = Region(os.dup(region.fd), writable=False, populate=True)
    assert os.fstat(region.fd).st_blocks * 512 == reader.nbytes == nbytes
    assert reader.view.readonly and _native.crc32c(reader.view) == _native.crc32c(bytes(nbytes))
    if nbytes:
        region.view[-1] = 7
        assert reader.view[-1] == 7
        assert _native.address(reader.view) % (2 * MIB) == 0
        with pytest.raises(PermissionError):
            os.ftruncate(region.fd, 0)
    region.close()
    reader.close()


def test_a_slice_outlives_close_and_then_the_mapping_goes():
    region = Region.allocate(2 * MIB)
    fd, address, part = region.fd, _native.address(region.view), region.view[:3]
    region.close()
    region.close()
    part[:] = b"abc"
    with pytest.raises(OSError):
        os.fstat(fd)
    with pytest.raises(InvalidArgument, match="closed"):
        len(region.view)
    assert is_mapped(address)
    del part
    assert not is_mapped(address)


def test_a_forked_child_holds_nothing_and_exits_cleanly():
    script = """
        import glob, os, sys
        from mithril_ckpt.tiers.shared_memory import Region

        region = Region.allocate(2 << 20)
        part = region.view[:1]
        if not (pid := os.fork()):
            assert "mithril-slot" not in open("/proc/self/maps").read()
            assert not any("mithril-slot" in os.path.realpath(fd) for fd in glob.glob("/proc/self/fd/*"))
            own = Region.allocate(2 << 20)  # It may take the parent's address and descriptor number.
            del part
            region.close()
            own.view[0] = 1
            os.fstat(own.fd)
            sys.exit(0)
        assert os.waitpid(pid, 0)[1] == 0 and part[0] == 0
        assert "numpy" not in sys.modules and "torch" not in sys.modules
    """
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, timeout=60)
    assert result.returncode == 0, result.stderr.decode()


def test_impossible_sizes_are_refused():
    with pytest.raises(OutOfMemory, match=r"1048576\.00 GiB needed.* leaves \d"):
        Region.allocate(1 << 50)
    with pytest.raises(InvalidArgument, match="multiple of 2 MiB"):
        Region.allocate(4096)


def test_a_refusal_by_the_kernel_leaks_nothing(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "injected")

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    before = set(os.listdir("/proc/self/fd"))
    with pytest.raises(OutOfMemory, match="kernel refused a slot of 4 MiB"):
        Region.allocate(4 * MIB)
    assert set(os.listdir("/proc/self/fd")) <= before


def test_memory_taken_by_others_in_mid_allocation_is_noticed(monkeypatch):
    readings = iter([GIB])
    monkeypatch.setattr(module, "allowances", lambda: [(next(readings, 0), "the node")])
    with pytest.raises(OutOfMemory, match="the rest of a slot of 130 MiB"):
        Region.allocate(130 * MIB)


@pytest.fixture
def write_proc_double(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_PROC", tmp_path)

    def write(files):
        for name, text in {"meminfo": "MemFree: 1 kB\nMemAvailable: 16777216 kB\n", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    return write


def test_without_cgroups_the_node_decides(write_proc_double):
    write_proc_double({})
    assert available_bytes() == 16 * GIB


def test_a_v2_limit_on_an_ancestor_counts_cache_as_free_but_not_slots(write_proc_double, tmp_path):
    write_proc_double(
        {
            "self/cgroup": "0::/job/step\n",
            "self/mountinfo": f"1 1 0:1 / {tmp_path}/my\\040groups rw shared:4 - cgroup2 cgroup2 rw\n",
            "my groups/job/step/memory.max": "max\n",
            "my groups/job/memory.max": 8 * GIB,
            "my groups/job/memory.current": 7 * GIB,
            "my groups/job/memory.stat": f"shmem {3 * GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}\n",
        }
    )
    assert available_bytes() == 4 * GIB
    require_memory(3 * GIB, "slots")
    with pytest.raises(OutOfMemory, match=r"for 2 slots: 4.00 GiB needed.*8.00 GiB in .*job/memory.max"):
        require_memory(4 * GIB, "2 slots")


def test_a_v1_limit_is_found_from_inside_a_container(write_proc_double, tmp_path):
    write_proc_double(
        {
            "self/cgroup": "5:cpu:/other\n4:memory:/docker/abc\n",
            "self/mountinfo": f"1 1 0:1 /docker/abc {tmp_path}/memory rw - cgroup cgroup rw,memory\n",
            "memory/memory.limit_in_bytes": 4 * GIB,
            "memory/memory.usage_in_bytes": 3 * GIB,
            "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}\n",
        }
    )
    assert available_bytes() == 2 * GIB
