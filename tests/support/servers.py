"""Starts an HTTP server's process on loopback."""

import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def http_server(command, env, health_path, parent=None):
    """Runs `command(port, folder)`, and yields the endpoint URL once `health_path` answers."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    endpoint = f"http://127.0.0.1:{port}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with tempfile.TemporaryDirectory(prefix="server-", dir=parent) as folder:
        log = Path(folder, "log")
        env = {**os.environ, "AWS_EC2_METADATA_DISABLED": "true", **env}
        with log.open("wb") as output:
            process = subprocess.Popen(command(port, folder), env=env, stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + 90
            while True:
                try:
                    opener.open(endpoint + health_path, timeout=30).close()
                    break
                except OSError as error:
                    if isinstance(error, urllib.error.HTTPError) and error.code in (400, 403):
                        break  # It is up, and has no page for strangers.
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError(f"The server did not start:\n{log.read_text()}") from None
                    time.sleep(0.05)
            yield endpoint
        finally:
            process.kill()
            process.wait()
