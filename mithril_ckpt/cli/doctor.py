"""`mithril doctor`."""

from dataclasses import asdict, astuple
from typing import Annotated

import typer

from mithril_ckpt.cli.arguments import JsonOption, StorageOptions, parse_storage_options
from mithril_ckpt.cli.output import print_json, print_table
from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.storage.locations import canonical


def doctor(
    root: Annotated[str | None, typer.Argument(metavar="[ROOT]", help="A folder or URL to try.")] = None,
    local_dir: Annotated[str | None, typer.Option(metavar="FOLDER", help="A local_dir to try.")] = None,
    storage_option: StorageOptions = None,
    as_json: JsonOption = False,
) -> None:
    """Check this machine's copy paths and memory, and a root. Exits with 1 on a real problem."""
    from mithril_ckpt.admin.doctor import check_machine, check_storage

    options = parse_storage_options(storage_option)
    if local_dir is not None and not (local_dir.strip() and canonical(local_dir).startswith("/")):
        raise InvalidArgument("--local-dir must be a folder on this machine")
    storage = [] if root is None else check_storage("root", root, options)
    storage += [] if local_dir is None else check_storage("local_dir", local_dir)
    findings = check_machine() + storage
    healthy = all(finding.verdict != "problem" for finding in findings)
    if as_json:
        print_json({"healthy": healthy, "findings": [asdict(each) for each in findings]})
    else:
        print_table(("check", "verdict", "detail"), map(astuple, findings))
    raise typer.Exit(0 if healthy else 1)
