"""Lets an agent in any folder read the files that a trainer's AWS settings name.

The files are handed over and not what they hold, so that the agent can read them again when a token
expires. One that the agent cannot see, as in a sidecar with other mounts, leaves it to its own settings.
"""

import os
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

OPTION = "mithril_aws_files"
"""The storage option that carries them."""

_FOLDER = "PWD"
_SESSION_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "credentials_file", "AWS_CONFIG_FILE": "config_file"}
_PROVIDER_FILES = {
    "AWS_CREDENTIAL_FILE": "ec2-credentials-file",
    "BOTO_CONFIG": "boto-config",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "container-role",
}
_WEB_TOKEN, _BUNDLE = "AWS_WEB_IDENTITY_TOKEN_FILE", "REQUESTS_CA_BUNDLE"
_COMPANIONS = (
    *("AWS_ROLE_ARN", "AWS_ROLE_SESSION_NAME"),
    *("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"),
)
# botocore runs a `credential_process` in this process's folder, and would wait for it for ever.
_RUN_IN_FOLDER = """
import subprocess, sys
folder, timeout_s, *command = sys.argv[1:]
try:
    done = subprocess.run(command, cwd=folder or None, timeout=float(timeout_s), capture_output=True)
except subprocess.TimeoutExpired:
    sys.exit(f"no progress for {timeout_s} s")
except OSError as error:
    sys.exit(str(error))
sys.stdout.buffer.write(done.stdout)
sys.stderr.buffer.write(done.stderr)
sys.exit(done.returncode)
"""


def of_this_process() -> dict[str, str]:
    """Its variables that name files, made absolute; those that go with them; and its folder."""
    found = {name: os.environ[name] for name in _COMPANIONS if os.environ.get(name)}
    with suppress(FileNotFoundError):  # The working directory was deleted.
        for name in (*_SESSION_FILES, *_PROVIDER_FILES, _WEB_TOKEN, _BUNDLE):
            if path := os.environ.get(name):
                found[name] = os.path.abspath(os.path.expanduser(os.path.expandvars(path)))
        found[_FOLDER] = os.getcwd()
    return found


def apply(handed: Mapping[str, str], session: Any, region: str | None, timeout_s: float) -> None:
    """Point a new botocore session at what `of_this_process` gave. `timeout_s` bounds credential helpers."""
    plain = (_FOLDER, *_COMPANIONS)  # The folder may be on a hung mount, so it is looked at only if needed.
    seen = {name: value for name, value in handed.items() if name in plain or os.path.exists(value)}
    for name in _SESSION_FILES.keys() & seen:
        session.set_config_variable(_SESSION_FILES[name], seen[name])
    for profile in session.full_config["profiles"].values():
        _anchor(profile, seen.get(_FOLDER, ""), timeout_s)
    if _BUNDLE in seen and not session.get_config_variable("ca_bundle"):
        session.set_config_variable("ca_bundle", seen[_BUNDLE])
    if any(seen.get(name) not in (None, os.environ.get(name)) for name in (*_PROVIDER_FILES, _WEB_TOKEN)):
        if region:
            session.set_config_variable("region", region)  # For STS: the providers are made here, early.
        _replace_providers(session, seen)


def _anchor(profile: dict[str, Any], folder: str, timeout_s: float) -> None:
    """Make the relative paths in a profile mean `folder`."""
    for name in ("ca_bundle", "web_identity_token_file"):
        if profile.get(name) and os.path.exists(path := os.path.join(folder, profile[name])):
            profile[name] = path
    if command := profile.get("credential_process"):
        folder = folder if os.path.isdir(folder) else ""
        prefix = shlex.join([sys.executable, "-I", "-S", "-c", _RUN_IN_FOLDER, folder, f"{timeout_s:g}"])
        profile["credential_process"] = f"{prefix} {command}"


def _replace_providers(session: Any, variables: Mapping[str, str]) -> None:
    """These read the environment themselves, so each is made again with the trainer's."""
    providers = session.get_component("credential_provider").providers
    methods = {method for name, method in _PROVIDER_FILES.items() if name in variables}
    # A profile that was asked for by name wins over a web identity in the environment.
    web_identity = _WEB_TOKEN in variables and "profile" not in session.instance_variables()
    for index, provider in enumerate(providers):
        if provider.METHOD in methods:
            providers[index] = type(provider)(environ={**os.environ, **variables})
        elif provider.METHOD == "assume-role-with-web-identity" and web_identity:
            providers[index] = _web_identity(type(provider), session, variables)


def _web_identity(kind: Any, session: Any, variables: Mapping[str, str]) -> Any:
    """A profile has the same settings, under the variables' names without "AWS_"."""
    profile = {name.removeprefix("AWS_").lower(): value for name, value in variables.items()}
    return kind(lambda: {"profiles": {"job": profile}}, session.create_client, "job", disable_env_vars=True)
