"""`abreast doctor`: shows a checkup of this machine."""

import json
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from abreast.cli.options import DEVICE_EXAMPLES
from abreast.diagnostics.machine import Card, Machine
from abreast.diagnostics.machine_checks import Finding
from abreast.diagnostics.machine_checkup import Checkup, LiveTest, check_up

_STYLES = {"note": "cyan", "warning": "yellow", "error": "bold red"}


def doctor(
    devices: Annotated[
        str | None,
        typer.Option(
            help=f"Devices for the live test, {DEVICE_EXAMPLES}. [default: all GPUs, else 'cpu*2']"
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Check the GPUs and the environment, and test workers on them."""
    with Console(stderr=True).status("Checking the machine and starting workers"):
        checkup = check_up(devices)
    if as_json:
        print(json.dumps(checkup.to_dict(), indent=2))
    else:
        _show(checkup, Console(highlight=False, markup=False, emoji=False))
    raise typer.Exit(0 if checkup.healthy else 1)


def _show(checkup: Checkup, console: Console) -> None:
    console.print(_facts(checkup.machine, checkup.live_test))
    console.print(_cards(checkup.machine.cards) if checkup.machine.cards else "")
    for finding in checkup.findings:
        console.print(_finding(finding), "")
    if checkup.healthy:
        console.print("Nothing is broken.", style="bold green")
    else:
        console.print("Something is broken: see the errors above.", style=_STYLES["error"])


def _facts(machine: Machine, live: LiveTest | None) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    build = f"CUDA {machine.torch_cuda_version}" if machine.torch_cuda_version else "no CUDA"
    table.add_row("Python", machine.python_version)
    table.add_row("torch", f"{machine.torch_version} ({build})")
    if machine.driver_version:
        driver = machine.driver_version
        if machine.driver_cuda_version:
            driver += f" (up to CUDA {machine.driver_cuda_version})"
        table.add_row("Driver", driver)
    table.add_row("CPU cores", str(machine.cpu_cores))
    if live:
        table.add_row("Workers", f"{', '.join(live.devices)}: ready in {live.start_seconds:.1f} s")
        table.add_row(
            "Transport",
            f"{live.transport}: {1000 * live.round_trip_seconds:.2f} ms a round trip, "
            f"{live.bytes_per_second / 1e9:.2f} GB/s",
        )
    return table


def _cards(cards: list[Card]) -> Table:
    table = Table("nvidia-smi", "torch", "GPU", "GiB used", "other users", box=box.SIMPLE_HEAD)
    for card in cards:
        users = [f"pid {user.pid}: {_gib(user.memory_bytes)} GiB" for user in card.other_users]
        table.add_row(
            "-" if card.smi_index is None else str(card.smi_index),
            "hidden" if card.torch_index is None else f"cuda:{card.torch_index}",
            card.name,
            f"{_gib(card.used_bytes)} of {_gib(card.memory_bytes)}",
            "\n".join(users),
            style="dim" if card.torch_index is None else None,
        )
    return table


def _finding(finding: Finding) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(width=len("warning"))
    table.add_column(overflow="fold")
    table.add_row(Text(finding.level, _STYLES[finding.level]), finding.message)
    table.add_row(Text("fix", "dim"), finding.fix)
    return table


def _gib(size: int | None) -> str:
    return "?" if size is None else f"{size / 2**30:.1f}"
