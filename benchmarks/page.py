"""Refreshes the tables and the chart of docs/performance.md from the JSON of a run.

python benchmarks/page.py build/bench.json

The page holds `<!-- KEY -->` and `<!-- end -->` around each table; KEY is a comparison's key, or `machine`.
"""

import re
import sys
from pathlib import Path

import msgspec

from mithril_ckpt.bench import chart, tables
from mithril_ckpt.bench.results import BenchReport

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"


def markdown(comparison):
    headings, *rows = tables.table(comparison)
    lines = [[comparison.title, *headings[1:]], ["---", *["---:"] * len(headings[1:])], *rows]
    verdicts = [f"- {tables.verdict(check)}".replace("MISSED", "**missed**") for check in comparison.checks]
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *verdicts])


def refresh(report, page=PAGE):
    """Tables of rows that were not run stay as they are."""
    blocks = {comparison.key: markdown(comparison) for comparison in report.comparisons()}
    facts = ", ".join(f"{name} {value}" for name, value in report.machine.items())
    blocks["machine"] = f"This run: {facts}. It took {report.seconds:.0f} s."

    def filled(found):
        return f"<!-- {found[1]} -->\n{blocks[found[1]]}\n<!-- end -->" if found[1] in blocks else found[0]

    page.write_text(re.sub(r"<!-- ([a-z-]+) -->\n.*?<!-- end -->", filled, page.read_text(), flags=re.DOTALL))
    charted = [outcome for outcome in report.outcomes if outcome.row != "scale"]
    chart.draw(msgspec.structs.replace(report, outcomes=charted), page.with_suffix(".png"))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    refresh(msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=BenchReport))
