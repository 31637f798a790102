"""Runs the demo and shows how the two runs compare."""

import copy
from pathlib import Path
from typing import Annotated, NoReturn

import torch
import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table
from torch import Tensor, nn

import abreast
from abreast.cli.demo.model import ByteTransformer, Size
from abreast.cli.demo.text import UnusableText, read_text, standard_library_text
from abreast.cli.demo.training import History, draw_batches, train
from abreast.cli.options import DEVICE_EXAMPLES, blaming
from abreast.devices import check_available, parse_devices, starting_shares

TOLERANCE = 1e-3
"""Rounding in float32 grows as training goes on, but stays well below this."""

_CPU_SIZE = Size(width=128, depth=2, context=64)
_GPU_SIZE = Size(width=384, depth=4, context=256)
_ROWS_PER_DEVICE = 16
_STEPS_SHOWN = 8


def demo(
    devices: Annotated[
        str | None,
        typer.Option(help=f"Devices {DEVICE_EXAMPLES}. [default: all GPUs, else 'cpu*2']"),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(help="A text file to learn from. [default: Python's standard library]"),
    ] = None,
    steps: Annotated[int, typer.Option(min=2, help="Training steps in each run.")] = 60,
) -> None:
    """Train a small transformer on one device and on several, and compare."""
    with blaming("--devices"):
        chosen = parse_devices(devices)
        check_available(chosen)
    if len(chosen) == 1:
        chosen *= 2
    on_cpu = any(device.type == "cpu" for device in chosen)
    size = _CPU_SIZE if on_cpu else _GPU_SIZE
    try:
        text = read_text(data, at_least=size.context + 1) if data else standard_library_text()
    except UnusableText as error:
        raise typer.BadParameter(str(error), param_hint="--data") from None

    torch.manual_seed(0)
    model = ByteTransformer(size).to(chosen[0])
    batches = draw_batches(text, steps, _ROWS_PER_DEVICE * len(chosen), size.context)
    fractions = starting_shares(chosen)
    shares = [round(fraction / min(fractions), 2) for fraction in fractions]
    console = Console(highlight=False, markup=False, emoji=False)
    _introduce(console, model, str(data or "Python's standard library"), chosen, shares)

    one = _train_visibly(console, "1 device ", copy.deepcopy(model), batches, chosen[0])
    model = abreast.parallelize(model, chosen, shares=shares)
    try:
        several = _train_visibly(console, f"{len(chosen)} devices", model, batches, chosen[0])
        rows = [device["rows"] for device in abreast.report(model).to_dict()["devices"]]
    finally:
        abreast.release(model)

    largest = (torch.tensor(one.losses) - torch.tensor(several.losses)).abs().max().item()
    console.print(_losses_side_by_side(one, several, len(chosen)))
    console.print(f"Largest difference  {largest:.1e} (tolerance {TOLERANCE:.0e})")
    console.print(f"Rows per device     {' + '.join(f'{count:,}' for count in rows)}")
    console.print(f"Speed               {_compare_speed(one, several, len(chosen))}")
    if len(set(chosen)) == 1:
        note = f"The replicas share one {'CPU' if on_cpu else 'GPU'}, so expect no gain."
        console.print(f"{'':20}{note}", style="dim")
    if not largest <= TOLERANCE:  # Written this way round to catch NaN.
        _fail(console, "The losses disagree.")
    if not any(rows[1:]):
        _fail(console, "The work was not shared out.")
    console.print("\nThe losses agree.", style="bold green")


def _introduce(
    console: Console,
    model: nn.Module,
    source: str,
    devices: list[torch.device],
    shares: list[float],
) -> None:
    weights = sum(parameter.numel() for parameter in model.parameters())
    names = ",".join(map(str, devices))
    ratio = ", ".join(f"{share:g}" for share in shares)
    console.print(f"A byte-level transformer ({weights:,} weights) learns from {source}.")
    console.print("It is trained twice. The second run adds one line:\n")
    line = f'model = abreast.parallelize(model, "{names}", shares=[{ratio}])'
    console.print(f"    {line}\n", style="cyan")


def _fail(console: Console, message: str) -> NoReturn:
    console.print(f"\n{message} Run `abreast doctor`.", style="bold red")
    raise typer.Exit(1)


def _train_visibly(
    console: Console, label: str, model: nn.Module, batches: Tensor, home: torch.device
) -> History:
    columns = (label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    with Progress(*columns, console=console, refresh_per_second=4) as progress:
        task = progress.add_task("starting", total=len(batches))
        return train(
            model,
            batches,
            home,
            on_step=lambda loss: progress.update(task, advance=1, description=f"loss {loss:.3f}"),
        )


def _losses_side_by_side(one: History, several: History, count: int) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("step", "loss on 1 device", f"loss on {count} devices", "difference"):
        table.add_column(heading, justify="right")
    shown = torch.linspace(0, len(one.losses) - 1, _STEPS_SHOWN).round().long().unique()
    for step in shown.tolist():
        left, right = one.losses[step], several.losses[step]
        table.add_row(str(step + 1), f"{left:.6f}", f"{right:.6f}", f"{abs(left - right):.1e}")
    return table


def _compare_speed(one: History, several: History, count: int) -> str:
    before, after = one.typical_step_seconds, several.typical_step_seconds
    return (
        f"{before / after:.2f}x: {1000 * before:.0f} ms a step on 1 device, "
        f"{1000 * after:.0f} ms on {count}"
    )
