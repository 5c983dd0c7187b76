"""Refreshes the tables and the chart of docs/performance.md from the JSON of a run.

python benchmarks/page.py build/bench.json

The page holds `<!-- KEY -->` and `<!-- end -->` around each block that is generated. KEY is a comparison's
key, `memory-ratio` or `machine`.
"""

import re
import sys
from pathlib import Path

import msgspec

from mithril_ckpt.bench import chart, tables
from mithril_ckpt.bench.results import BenchReport

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"
# The page leaves out the targets. These figures stand only in checks, which are found by label.
SENTENCES = {
    "time added by Mithril, to memory": "Saving to memory adds {value} to a step.",
    "time added by Mithril, to disk": "Saving to disk adds {value}. The fastest competitor adds {target}.",
    "margin of the time added to memory": "The figure for memory is within {value} of a step (95%).",
    "in all": "That is {value} in all.",
    "growth": "Memory grew by {value}.",
    "more open descriptors": "The number of open file descriptors grew by {value}.",
    "growth of the peak memory": "With ten times the input, peak memory grows {value}.",
    "bytes of a full save, not declared": "Not declared, that is {value} of a full save.",
    "bytes of a full save, declared": "Declared, it is {value}.",
    "time of a full save, declared": "Declared, it takes {value} of the time of a full save.",
    "shared memory of the fullest node": "With parity, the fullest node has {value} of shared memory.",
}


def ratio(seconds, reference_s):
    times = max(seconds / reference_s, reference_s / seconds)
    digits = 2 if times < 1.1 else 1 if times < 20 else 0
    return f"{times:.{digits}f}x {'faster' if seconds < reference_s else 'slower'}"


def markdown(comparison):
    """A table in which each time has its ratio to the first row's, then the figures that it lacks."""
    headings, *rows = tables.table(comparison)
    headings = [comparison.title, *(heading.replace("Cold first", "First try") for heading in headings[1:])]
    if comparison.key == "peer-restore":  # Its other rows are those of the table before it.
        rows[1:] = [[row[0], "as above", *[""] * len(row[2:])] for row in rows[1:]]
    if comparison.unit == "s":
        first = comparison.series[0]
        headings.insert(2, f"Against {first.name}")
        for row, series in zip(rows, comparison.series, strict=True):
            row.insert(2, "" if series is first else ratio(series.median, first.median))
    lines = [f"| {' | '.join(line)} |" for line in (headings, ["---", *["---:"] * len(headings[1:])], *rows)]
    sentences = []
    for check in comparison.checks:
        if sentence := SENTENCES.get(check.label.partition(";")[0]):
            value, target = (tables.amount(figure, check.unit) for figure in (check.value, check.target))
            sentences.append(sentence.format(value=value, target=target))
    return "\n".join([*lines, "", " ".join(sentences)]).rstrip()


def refresh(report, page=PAGE):
    """Tables of rows that were not run stay as they are."""
    blocks = {comparison.key: markdown(comparison) for comparison in report.comparisons()}
    for held in (comparison for comparison in report.comparisons() if comparison.key == "memory"):
        times = held.checks[0].value / (3 * report.settings.size_bytes)
        blocks["memory-ratio"] = f"It is {times:.2f} times the size of three bare copies of the state."
    facts = ", ".join(f"{name} {value}" for name, value in report.machine.items())
    blocks["machine"] = f"This run: {facts}. It took {report.seconds:.0f} s."

    def filled(found):
        return f"<!-- {found[1]} -->\n{blocks[found[1]]}\n<!-- end -->" if found[1] in blocks else found[0]

    if unplaced := [key for key in blocks if f"<!-- {key} -->" not in page.read_text()]:
        print(f"{page} has no block for: {', '.join(unplaced)}", file=sys.stderr)
    page.write_text(re.sub(r"<!-- ([a-z-]+) -->\n.*?<!-- end -->", filled, page.read_text(), flags=re.DOTALL))
    charted = [outcome for outcome in report.outcomes if outcome.row != "scale"]
    chart.draw(msgspec.structs.replace(report, outcomes=charted), page.with_suffix(".png"))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    refresh(msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=BenchReport))
