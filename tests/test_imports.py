"""Imports point one way, as docs/internals/architecture.md says."""

import ast
import re
from pathlib import Path

import mithril_ckpt

PACKAGE = Path(mithril_ckpt.__file__).parent
# A package may import from its own row and from those below.
ROWS = [
    "__main__ __init__",
    "cli",
    "admin bench demo fleet integrations",
    "convert",
    "recovery",
    "checkpointer following loading",
    "save",
    "restore",
    "world",
    "options",
    "state",
    "snapshot",
    "agent",
    "tiers",
    "storage wire",
    "format",
    "errors threads _native _cuda",
]
ROW_OF = {name: row for row, names in enumerate(ROWS) for name in names.split()}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("mithril_ckpt."):
            yield node.module.removeprefix("mithril_ckpt.")


def test_no_module_imports_from_above():
    upward = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path in PACKAGE.rglob("*.py")
        for name in imported_by(path)
        if ROW_OF[name.split(".")[0]] < ROW_OF[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
    ]
    assert upward == []


def test_only_the_commands_import_more_of_the_agent_than_its_rules():
    inside = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path in PACKAGE.rglob("*.py")
        if path.relative_to(PACKAGE).parts[0] not in ("agent", "cli")
        for name in imported_by(path)
        if name.startswith("agent") and not name.startswith("agent.rules")
    ]
    assert inside == []


def test_only_the_commands_import_typer_or_rich():
    barred = [
        f"{path.relative_to(PACKAGE)} imports {library}"
        for path in PACKAGE.rglob("*.py")
        for library in re.findall(r"(?m)^\s*(?:from|import) (typer|rich)\b", path.read_text())
        if path.parent.name != "cli"
    ]
    assert barred == []
