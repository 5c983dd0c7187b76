"""`mithril demo`, as the README runs it."""

import subprocess
import sys


def test_the_demo_ends_bit_identical_and_leaves_nothing(sockets):
    done = subprocess.run([sys.executable, "-m", "mithril_ckpt", "demo"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "MB from memory" in done.stdout and "MB from remote" in done.stdout
    assert done.stdout.count("bit-identical") == 3
    timeline = [done.stdout.index(f"ms  {kind}") for kind in ("killed", "fenced", "restored", "continuing")]
    assert timeline == sorted(timeline) and "ms  detected" in done.stdout
    assert not list(sockets.iterdir())
