"""Results as rows of text, for a terminal or a Markdown page. No torch."""

from mithril_ckpt.bench.results import Check, Comparison

HEADINGS = ("", "Median", "Of the state", "Range", "Samples", "Rate", "Cold first")


def amount(value: float, unit: str) -> str:
    if unit == "s":
        return f"{value:.2f} s" if abs(value) >= 1 else f"{value * 1e3:.{0 if abs(value) >= 0.1 else 1}f} ms"
    if unit == "bytes":
        return f"{value / 1e6:,.{0 if abs(value) >= 1e8 else 1}f} MB"
    if unit == "S":
        return f"{value:.{2 if value >= 0.1 else 3}f} S"
    if unit == "%" and value < 10:
        return f"{value:.3g}%"
    return f"{value:.{1 if unit == 'x' else 0}f}{unit}"


def table(comparison: Comparison) -> list[list[str]]:
    """The headings, then a row per series. Columns that would be empty are left out."""
    unit, rows = comparison.unit, []
    for one in comparison.series:
        several = len(one.samples) > 1
        rows.append(
            [
                one.name,
                amount(one.median, unit),
                amount(one.median / comparison.state_bytes, "S") if comparison.state_bytes else "",
                f"{amount(min(one.samples), unit)} to {amount(max(one.samples), unit)}" if several else "",
                str(len(one.samples)) if unit == "s" else "",
                f"{comparison.nbytes / one.median / 1e9:.2f} GB/s" if comparison.nbytes else "",
                "" if one.first is None else amount(one.first, unit),
            ]
        )
    headings = HEADINGS if unit == "s" else ("", comparison.quantity, *HEADINGS[2:])
    used = [column for column in range(len(headings)) if any(row[column] for row in rows)]
    return [[row[column] for column in used] for row in (headings, *rows)]


def verdict(check: Check) -> str:
    bound = "at most" if check.at_most else "at least"
    value, target = amount(check.value, check.unit), amount(check.target, check.unit)
    if value == target and not check.met:
        value = f"just {'over' if check.at_most else 'under'} {value}"
    return (
        f"{'met' if check.met else 'MISSED'}: {check.label}: {value} ({bound} {target.replace('.0x', 'x')})"
    )
