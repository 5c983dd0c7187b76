"""Azure's blob service on loopback, through Microsoft's emulator Azurite."""

import base64
import os
import uuid
from contextlib import contextmanager

from tests.support.compilers import require_tool
from tests.support.servers import http_server

ACCOUNT = "dummyaccount"
KEY = base64.b64encode(b"dummy-account-key").decode()


@contextmanager
def azurite_server():
    """Yields the endpoint URL. Install it with `npm install -g azurite`, or name it in AZURITE_BIN."""
    binary = require_tool(os.environ.get("AZURITE_BIN") or "azurite-blob")

    def command(port, _):
        flags = ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
        return [binary, "--blobHost", "127.0.0.1", "--blobPort", str(port), *flags]

    with http_server(command, {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}, "/") as endpoint:
        yield endpoint


def azure_options(endpoint, key=KEY):
    """For `storage_options`. With a key in hand, no client looks for a managed identity."""
    return {"connection_string": f"AccountName={ACCOUNT};AccountKey={key};BlobEndpoint={endpoint}/{ACCOUNT}"}


def new_container(endpoint):
    """Its URL."""
    from azure.storage.blob import BlobServiceClient

    name = f"container-{uuid.uuid4().hex[:12]}"
    with BlobServiceClient.from_connection_string(azure_options(endpoint)["connection_string"]) as service:
        service.create_container(name)
    return f"az://{name}"
