"""Shows a report's facts as text and as HTML, from the same tables."""

import html
import io
import os
import shutil
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


class _Grid(NamedTuple):
    headings: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    numeric: range


def _size(count: int | None) -> str:
    if count is None:
        return "-"
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _headline(facts: dict[str, Any]) -> str:
    count = len(facts["devices"])
    line = f"{facts['model']} on {count} device{'s' * (count > 1)}"
    if facts["transport"] is None:
        return f"{line}: nothing has been split"
    return (
        f"{line}: {facts['parallel_fraction']:.0%} of the time ran in parallel, "
        f"{_size(facts['bytes_moved'])} moved ({facts['transport']} transport)"
    )


def _grids(facts: dict[str, Any]) -> Iterator[_Grid]:
    devices = [
        (
            row["device"],
            f"{row['share']:.0%}",
            f"{row['rows']:,}",
            f"{row['busy_seconds']:.2f} s",
            _size(row["peak_bytes"]),
        )
        for row in facts["devices"]
    ]
    yield _Grid(("device", "share", "rows", "busy", "peak memory"), devices, range(1, 5))
    calls = [
        (
            row["name"],
            f"{row['split_calls']:,} of {row['calls']:,}",
            row["inputs"] or "-",
            row["outputs"] or "-",
        )
        for row in facts["calls"]
    ]
    if calls:
        yield _Grid(("call", "split", "inputs", "outputs"), calls, range(1, 2))


def _notes(facts: dict[str, Any]) -> Iterator[list[str]]:
    """Paragraphs of lines. Calls that stayed whole for the same reason share one."""
    reasons: dict[tuple[str, str | None, str | None], list[str]] = {}
    for row in facts["calls"]:
        if row["reason"]:
            reasons.setdefault((row["reason"], row["where"], row["fix"]), []).append(row["name"])
    for (reason, where, fix), names in reasons.items():
        who = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
        place = where and where.removeprefix(os.getcwd() + os.sep)
        yield [f"{who} ran whole because {reason}.", *filter(None, (place, fix))]
    yield from ([advice] for advice in facts["advice"])


def as_text(facts: dict[str, Any]) -> str:
    file = io.StringIO()
    width = max(shutil.get_terminal_size((100, 24)).columns, 60)
    console = Console(file=file, width=width, color_system=None, force_jupyter=False)
    console.print(Text(_headline(facts)))
    for grid in _grids(facts):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for at, heading in enumerate(grid.headings):
            table.add_column(
                heading, justify="right" if at in grid.numeric else "left", overflow="fold"
            )
        for row in grid.rows:
            table.add_row(*map(Text, row))
        console.print("", table)
    for first, *rest in _notes(facts):
        console.print()
        console.print(Text(first))
        for line in rest:  # Not wrapped, so that a terminal can open a file and line.
            console.print(Text(f"  {line}"), soft_wrap=True)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def as_html(facts: dict[str, Any]) -> str:
    parts = [f"<p><strong>{html.escape(_headline(facts))}</strong></p>"]
    for grid in _grids(facts):
        head = _html_row("th", grid.headings, grid.numeric)
        body = "".join(_html_row("td", row, grid.numeric) for row in grid.rows)
        parts.append(
            f'<table style="margin:0.8em 0"><thead>{head}</thead><tbody>{body}</tbody></table>'
        )
    parts += [f"<p>{'<br>'.join(map(html.escape, lines))}</p>" for lines in _notes(facts)]
    return f"<div>{''.join(parts)}</div>"


def _html_row(tag: str, cells: tuple[str, ...], numeric: range) -> str:
    aligned = ((cell, "right" if at in numeric else "left") for at, cell in enumerate(cells))
    items = (
        f'<{tag} style="text-align:{side};padding:0.2em 0.8em">{html.escape(cell)}</{tag}>'
        for cell, side in aligned
    )
    return f"<tr>{''.join(items)}</tr>"
