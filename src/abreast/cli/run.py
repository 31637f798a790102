"""`abreast run`: an unchanged script, with `torch.nn.DataParallel` replaced."""

import os
import signal
import sys
from typing import Annotated

import typer
from torch import nn

import abreast
from abreast.api import on_parallelize
from abreast.cli.drop_in import replace_data_parallel
from abreast.cli.launch import run_module, run_script, show_uncaught
from abreast.cli.options import DEVICE_EXAMPLES, blaming
from abreast.cli.torchrun import take_part
from abreast.devices import parse_devices, parse_shares
from abreast.devices.spec import DEVICES_VARIABLE
from abreast.pool.hosts import TorchrunJob

_NOTHING_WRAPPED = """\
abreast: {program} never wrapped a model, so nothing ran in parallel. (A test such as
`if torch.cuda.device_count() > 1` may have skipped its nn.DataParallel.)
Import abreast, and add this line after the model is built:

    model = abreast.parallelize(model)
"""


def run(
    program: Annotated[str, typer.Argument(metavar="SCRIPT", help="The script to run.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed on untouched.")
    ] = None,
    devices: Annotated[
        str | None,
        typer.Option(help=f"Devices to use instead of the script's, {DEVICE_EXAMPLES}."),
    ] = None,
    shares: Annotated[
        str | None, typer.Option(help="A fixed ratio of rows, such as 3,1. [default: measured]")
    ] = None,
    report: Annotated[
        bool, typer.Option("--report", help="At the end, show what ran in parallel.")
    ] = False,
    module: Annotated[
        bool, typer.Option("-m", help="SCRIPT is the name of a module, as with python -m.")
    ] = False,
) -> None:
    """Run an unchanged script with nn.DataParallel replaced by abreast's."""
    if not module and not os.path.exists(program):
        raise typer.BadParameter(
            f"There is no file {program!r}. To run a module, put -m before its name.",
            param_hint="SCRIPT",
        )
    status: str | int | None = None
    if TorchrunJob.is_running():
        with blaming("--devices"):
            devices = take_part(
                devices, lambda: status if isinstance(status, int) else bool(status)
            )
    try:
        _apply_options(devices, shares)
    except typer.BadParameter as error:
        status = error.exit_code
        raise
    wrapped = _WrappedModels(keep=report)
    on_parallelize(wrapped.add)

    try:
        (run_module if module else run_script)(program, arguments or [])
    except SystemExit as request:
        status = request.code
    except BaseException as error:
        show_uncaught(error)
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1

    for model in wrapped.kept.values():
        print(abreast.report(model), file=sys.stderr)
    if not wrapped.any and not status:
        print(_NOTHING_WRAPPED.format(program=program), file=sys.stderr)
    sys.exit(status)


def _apply_options(spec: str | None, shares: str | None) -> None:
    # Whether the GPUs exist is not checked yet: the script may still set CUDA_VISIBLE_DEVICES.
    devices = None
    if spec is not None:
        with blaming("--devices"):
            devices = parse_devices(spec)
        with blaming("--shares"):
            parse_shares(shares, len(devices))
        os.environ[DEVICES_VARIABLE] = spec
    replace_data_parallel(devices, shares)


class _WrappedModels:
    """Notes that models were wrapped, and keeps them alive only if a report will need them."""

    def __init__(self, keep: bool) -> None:
        self._keep = keep
        self.any = False
        self.kept: dict[int, nn.Module] = {}

    def add(self, model: nn.Module) -> None:
        self.any = True
        if self._keep:
            self.kept[id(model)] = model
