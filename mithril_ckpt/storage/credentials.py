"""Credentials: taken from the trainer's environment for the agent, and kept out of messages."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from mithril_ckpt.storage import aws_files

_SECRET_NAME = re.compile(r"key|secret|token|passw|credential|connection_string|auth|user", re.IGNORECASE)
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*:[^/\s]*(?=@)|(?<=\?)[^\s'\"]*=[^\s'\"]*")
_KEY_VARIABLES = {"key": "AWS_ACCESS_KEY_ID", "secret": "AWS_SECRET_ACCESS_KEY", "token": "AWS_SESSION_TOKEN"}
# Options that name a file: botocore's, paramiko's (sftp), and those of the plugins for HDFS, lakeFS and OCI.
_FILE_OPTIONS = {
    *("verify", "client_cert", "proxy_ca_bundle", "proxy_client_cert", "key_filename"),
    *("kerb_ticket", "session_cert", "session_verify", "ssl_ca_cert", "config"),
}


def with_absolute_paths(value: Any, name: str = "") -> Any:
    """Options in which the files that they name can be found from any folder."""
    if isinstance(value, dict):
        return {key: with_absolute_paths(inner, key) for key, inner in value.items()}
    if isinstance(value, list):
        return [with_absolute_paths(inner, name) for inner in value]
    return _absolute(value) if name in _FILE_OPTIONS else value


def with_google_key_file(options: dict[str, Any]) -> dict[str, Any]:
    """gcsfs `options`, with the key file that they or this process's environment name by a relative path."""
    token, file = options.get("token"), os.environ.get("GOOGLE_APPLICATION_CREDENTIALS", "")
    if token not in (None, "google_default"):
        return options if token in ("anon", "cache", "cloud") else options | {"token": _absolute(token)}
    if not os.path.isabs(file):
        with suppress(OSError, ValueError, AttributeError), open(file, "rb") as key:
            if json.load(key).get("type") in ("service_account", "authorized_user"):  # All that gcsfs reads.
                return options | {"token": _absolute(file)}
    return options


def _absolute(value: Any) -> Any:
    return os.path.abspath(value) if isinstance(value, str) and os.path.exists(value) else value


def with_aws_environment(options: dict[str, Any]) -> dict[str, Any]:
    """s3fs `options`, plus what this process's AWS variables say about the things that they leave open."""
    env = {name: value for name, value in os.environ.items() if value}
    options = dict(options)
    client = dict(options.get("client_kwargs") or {})
    given = {name for name, value in {**options, **client}.items() if value not in (None, False)}
    # An identity is taken whole or not at all: one's token does not fit another's key.
    if not given & {"key", "username", "aws_access_key_id", "anon", "profile"}:
        if "AWS_ACCESS_KEY_ID" in env:
            options |= {option: env[name] for option, name in _KEY_VARIABLES.items() if name in env}
        elif "AWS_PROFILE" in env:
            options["profile"] = env["AWS_PROFILE"]
    endpoint = env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL")
    ignored = env.get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "").lower() == "true"
    if endpoint and not ignored and "endpoint_url" not in given:
        options["endpoint_url"] = endpoint
    region = env.get("AWS_DEFAULT_REGION") or env.get("AWS_REGION")
    if region and "region_name" not in {*given, *(options.get("config_kwargs") or {})}:
        client["region_name"] = region
    if "AWS_CA_BUNDLE" in env and "verify" not in client:
        client["verify"] = os.path.abspath(env["AWS_CA_BUNDLE"])
    options[aws_files.OPTION] = aws_files.of_this_process()
    return options | {"client_kwargs": client} if client else options


def redact(text: str, options: Mapping[str, Any]) -> str:
    """`text`, which came from a library or a server, without the secrets that it may quote."""
    secrets = {*_secrets(options), *(os.environ.get(name, "") for name in _KEY_VARIABLES.values())}
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        # A short dummy such as "x" must not be cut out of the middle of words.
        pattern = re.escape(secret) if len(secret) > 7 else rf"(?<!\w){re.escape(secret)}(?!\w)"
        text = re.sub(pattern, "***", text)
    return _URL_SECRETS.sub("***", text)


def _secrets(value: object, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, is_secret)
    elif is_secret and isinstance(value, str):
        yield value
