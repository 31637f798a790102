"""Shows a report's facts as text and as HTML, from the same tables."""

import html
import io
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from abreast.diagnostics.report_facts import CallFacts, Facts, OptimizerFacts

COSTS_SHOWN = 4
CALLS_SHOWN = 6
_BYTES_PER_SECOND = 1e10
"""A rough speed of a link. It serves only to rank gathers among the costs that are timed."""


class _Grid(NamedTuple):
    """A table of text."""

    headings: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    numeric: range
    """The columns that are aligned to the right."""


class _Note(NamedTuple):
    """A sentence, and lines below it that must not be wrapped, such as a file and a line."""

    text: str
    details: Sequence[str] = ()


class _UnsharedWork(NamedTuple):
    """One entry in the report's list of costs."""

    seconds: float
    text: str
    where: str | None
    fix: str | None = None


def _size(count: int | None) -> str:
    if count is None:
        return "-"
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    if count >= 1e5:
        return f"{count / 1e6:.1f} MB"
    return f"{count / 1e3:.1f} kB"


def _seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.1 else f"{1000 * seconds:.1f} ms"


def _headline(facts: Facts) -> str:
    count = len(facts["devices"])
    noun = "devices" if count > 1 else "device"
    line = f"{facts['model']} on {count} {noun}"
    if not any(call["split_calls"] for call in facts["calls"]):
        return f"{line}: nothing has been split"
    most = max(device["compute_share"] for device in facts["devices"])
    best = 1 / count
    return f"{line}: the busiest still does {most:.0%} of one device's work ({best:.0%} at best)"


def _blocks(facts: Facts) -> Iterator[_Grid | _Note]:
    """Yield the report's tables and notes, in the order in which they are shown."""
    devices = [
        (
            row["device"],
            f"{row['compute_share']:.0%}",
            f"{row['share']:.0%}",
            f"{row['rows']:,}",
            _seconds(row["busy_seconds"]),
            _size(row["peak_bytes"]),
        )
        for row in facts["devices"]
    ]
    yield _Grid(("device", "work", "share", "rows", "busy", "peak memory"), devices, range(1, 6))
    costs = sorted(_costs(facts), key=lambda cost: -cost.seconds)
    for number, cost in enumerate(costs[:COSTS_SHOWN], 1):
        details = [_shortened(line) for line in (cost.where, cost.fix) if line]
        yield _Note(f"{number}. {cost.text}", details)
    if calls := _calls(facts):
        yield _Grid(("call", "split", "inputs", "outputs"), calls, range(1, 2))
    if facts["transport"] is not None:
        yield _Note(
            f"{facts['parallel_fraction']:.0%} of the time was spent in split calls, which moved "
            f"{_size(facts['bytes_moved'])} ({facts['transport']} transport)."
        )
    if steps := _steps(facts["optimizer"]):
        yield _Note(steps)
    if unaudited := [row for row in facts["calls"] if row["audit"]]:
        yield _Note(f"{_names(unaudited)} was not audited: {unaudited[0]['audit']}.")
    if results := sum(row["results_on_replicas"] for row in facts["calls"]):
        yield _Note(f"{results:,} losses and metrics ran where their large outputs were made.")
    if fetched := [row for row in facts["calls"] if row["came_home"]]:
        yield _Note(f"A large output of {_names(fetched)} came home: {fetched[0]['came_home']}.")
    if kernels := facts["shared_kernels"]:
        yield _Note(f"Shared on evidence, since no rule can see into them: {', '.join(kernels)}.")
    yield from map(_Note, facts["advice"])


def _steps(facts: OptimizerFacts) -> str:
    """Say who has taken the optimizer's steps, and how many passes have needed a reduction."""
    repeated = facts["repeated_steps"]
    sharded = facts["sharded_steps"]
    total = repeated + sharded + facts["home_steps"]
    sentences = []
    if repeated:
        sentences.append(f"The workers repeated {repeated:,} of {total:,} optimizer steps.")
    if sharded:
        sentences.append(f"{sharded:,} of {total:,} optimizer steps were sharded.")
    if facts["reason"]:
        sentences.append(f"The weights had to be sent after a step, because {facts['reason']}.")
    passes, reductions = facts["backward_passes"], facts["reductions"]
    if reductions < passes:
        sentences.append(f"{passes:,} backward passes needed {reductions:,} reductions.")
    return " ".join(sentences)


def _costs(facts: Facts) -> Iterator[_UnsharedWork]:
    """Yield the calls that ran whole, the ops that every device repeated, and the gathers."""
    reasons: dict[tuple[str, str | None, str | None], list[CallFacts]] = {}
    for row in facts["calls"]:
        if row["reason"] and row["split_calls"] < row["calls"]:
            reasons.setdefault((row["reason"], row["where"], row["fix"]), []).append(row)
    for (reason, where, fix), rows in reasons.items():
        seconds = sum(row["whole_seconds"] for row in rows)
        spent = f" for {_seconds(seconds)}" if seconds else ""
        text = f"{_names(rows)} ran whole{spent}, because {reason}."
        yield _UnsharedWork(seconds, text, where, fix)
    for repeated in facts["repeated"]:
        text = f"Every device repeated `{repeated['op']}` for {_seconds(repeated['seconds'])}."
        yield _UnsharedWork(repeated["seconds"], text, repeated["where"])
    for gather in facts["gathers"]:
        text = f"The batch was gathered for `{gather['op']}`, which moved {_size(gather['bytes'])}."
        yield _UnsharedWork(gather["bytes"] / _BYTES_PER_SECOND, text, gather["where"])


def _names(rows: Sequence[CallFacts]) -> str:
    return rows[0]["name"] + (f" and {len(rows) - 1} more" if len(rows) > 1 else "")


def _shortened(line: str) -> str:
    return line.removeprefix(os.getcwd() + os.sep)


def _calls(facts: Facts) -> list[tuple[str, ...]]:
    """Make the table of calls. Layers whose names differ only in a number share a row."""
    groups: dict[str, list[CallFacts]] = {}
    for row in facts["calls"]:
        groups.setdefault(re.sub(r"\.\d+(?=\.|$)", ".*", row["name"]), []).append(row)
    rows: list[tuple[str, ...]] = []
    for name, group in groups.items():
        split = sum(row["split_calls"] for row in group)
        calls = sum(row["calls"] for row in group)
        example = max(group, key=lambda row: row["split_calls"])
        label = f"{name} ({len(group)})" if len(group) > 1 else group[0]["name"]
        inputs = example["inputs"] or "-"
        outputs = example["outputs"] or "-"
        rows.append((label, f"{split:,} of {calls:,}", inputs, outputs))
    if len(rows) > CALLS_SHOWN + 1:
        rows[CALLS_SHOWN:] = [(f"and {len(rows) - CALLS_SHOWN} more", "", "", "")]
    return rows


def as_text(facts: Facts) -> str:
    file = io.StringIO()
    width = max(shutil.get_terminal_size((100, 24)).columns, 60)
    console = Console(file=file, width=width, color_system=None, force_jupyter=False)
    console.print(Text(_headline(facts)))
    for block in _blocks(facts):
        console.print()
        if isinstance(block, _Note):
            console.print(Text(block.text))
            for line in block.details:  # Not wrapped, so that a terminal can open a file and line.
                console.print(Text(f"   {line}"), soft_wrap=True)
            continue
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for i, heading in enumerate(block.headings):
            side: JustifyMethod = "right" if i in block.numeric else "left"
            table.add_column(heading, justify=side, overflow="fold")
        for row in block.rows:
            table.add_row(*map(Text, row))
        console.print(table)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def as_html(facts: Facts) -> str:
    parts = [f"<p><strong>{html.escape(_headline(facts))}</strong></p>"]
    for block in _blocks(facts):
        if isinstance(block, _Note):
            details = (f"<br><code>{html.escape(line)}</code>" for line in block.details)
            parts.append(f"<p>{html.escape(block.text)}{''.join(details)}</p>")
            continue
        head = _html_row("th", block.headings, block.numeric)
        body = "".join(_html_row("td", row, block.numeric) for row in block.rows)
        parts.append(
            f'<table style="margin:0.8em 0"><thead>{head}</thead><tbody>{body}</tbody></table>'
        )
    return f"<div>{''.join(parts)}</div>"


def _html_row(tag: str, cells: tuple[str, ...], numeric: range) -> str:
    items = []
    for i, cell in enumerate(cells):
        side = "right" if i in numeric else "left"
        style = f"text-align:{side};padding:0.2em 0.8em"
        items.append(f'<{tag} style="{style}">{html.escape(cell)}</{tag}>')
    return f"<tr>{''.join(items)}</tr>"
