"""`mithril report`."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mithril_ckpt.admin.wording import LABELS, duration, moment
from mithril_ckpt.cli.arguments import JsonOption, RootArgument, StorageOptions, open_sources
from mithril_ckpt.cli.output import print_json, print_table, say
from mithril_ckpt.errors import CheckpointError, InvalidArgument

if TYPE_CHECKING:
    from mithril_ckpt.admin.goodput import Account

_INTERRUPTIONS_SHOWN = 20


def report(
    root: RootArgument,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the timeline here.")] = None,
    storage_option: StorageOptions = None,
    as_json: JsonOption = False,
) -> None:
    """Show a run's goodput, its interruptions, and where the lost time went."""
    from mithril_ckpt.admin.evidence import gather
    from mithril_ckpt.admin.goodput import account
    from mithril_ckpt.admin.timeline import draw

    store = open_sources(root, storage_option).root
    evidence = gather(store)
    found = account(evidence.pages, evidence.now_s)
    if found is None:
        raise CheckpointError(
            f"{store.where} has no event log to report on. {' '.join(evidence.gaps)} "
            "Jobs keep one unless MITHRIL_LOG_INTERVAL is 0."
        )
    if svg:
        try:
            svg.expanduser().write_text(draw(found, store.where), encoding="utf-8")
        except OSError as error:
            raise InvalidArgument(f"cannot write --svg {svg}: {error.strerror}. Name another file.") from None
    if as_json:
        names = ("running", "start_s", "end_s", "wall_s", "goodput", "mtbi_s", "seconds", "replayed_steps")
        fields = {"root": store.where, **{name: getattr(found, name) for name in names}}
        lists = {name: [asdict(each) for each in getattr(found, name)] for name in ("interruptions", "spans")}
        print_json(fields | lists | {"unseen": evidence.gaps})
    else:
        _show(found, store.where, evidence.gaps, svg)


def _show(found: "Account", where: str, gaps: list[str], svg: Path | None) -> None:
    from mithril_ckpt.admin.timeline import headline

    say(f"{where}: {moment(found.start_s)} to {moment(found.end_s)} UTC{', running' * found.running}")
    say(headline(found))
    times = [
        (
            label,
            duration(found.seconds[name]),
            f"{found.seconds[name] / found.wall_s:.1%}" if name != "paused" and found.wall_s > 0 else "-",
        )
        for name, label in LABELS.items()
        if found.seconds[name] or name not in ("paused", "replica_recovery", "absent_replicas")
    ]
    print()
    print_table(("spent on", "time", "share"), times)
    print()
    if found.interruptions:
        rows = [
            (
                moment(each.at_s),
                each.cause,
                *("-" if step is None else f"{step:,}" for step in (each.step, each.resumed_step)),
                duration(each.lost_s),
                each.detail,
            )
            for each in found.interruptions[-_INTERRUPTIONS_SHOWN:]
        ]
        print_table(("when (UTC)", "cause", "last save", "resumed from", "lost", "detail"), rows)
        print()
    if len(found.interruptions) > _INTERRUPTIONS_SHOWN:
        causes = Counter(each.cause for each in found.interruptions).most_common()
        counts = ", ".join(f"{cause} {count:,}" for cause, count in causes)
        say(f"Those are the last {_INTERRUPTIONS_SHOWN}; --json has all. By cause: {counts}.")
    for gap in gaps:
        say(f"Not seen: {gap}")
    say(f"The timeline is in {svg}." if svg else "Add --svg FILE for a timeline.")
