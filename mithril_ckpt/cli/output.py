"""Tables, lines, JSON and progress bars. Whatever a user named is printed as text, never as markup."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from mithril_ckpt.admin.wording import spelled_out

_PIPE_WIDTH = 100_000  # A row stays on one line, for grep.


def printable(value: object) -> str:
    """With control characters spelled out, so that a name cannot drive the terminal or fake a row."""
    text = spelled_out(str(value))
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(line: str) -> None:
    print(printable(line))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_result(as_json: bool, value: object, line: str) -> None:
    print(json.dumps(value, indent=2) if as_json else printable(line))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    columns = (Column(Text(printable(heading)), overflow="fold") for heading in headings)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


@contextmanager
def progress_bar(doing: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of the bytes just done and the total. It draws on stderr, if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda nbytes, total_bytes: None
        return
    from rich import progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(doing, total=None)
        yield lambda nbytes, total_bytes: bar.update(task, advance=nbytes, total=total_bytes)
