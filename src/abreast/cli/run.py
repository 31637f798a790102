"""`abreast run`: runs an unchanged script, and shares its models among devices."""

import os
import signal
import sys
from typing import Annotated

import typer
from torch import nn

import abreast
from abreast.api.wrap import on_parallelize, on_release
from abreast.cli.drop_in import replace_data_parallel
from abreast.cli.finder import ModelFinder
from abreast.cli.installed_gpus import check_installed
from abreast.cli.launch import run_module, run_script, show_uncaught
from abreast.cli.options import DEVICE_EXAMPLES, blaming
from abreast.cli.target import CannotRun, check_script
from abreast.cli.torchrun import join_torchrun_job
from abreast.devices import parse_devices, parse_shares
from abreast.devices.spec import DEVICES_VARIABLE, devices_from_environment
from abreast.pool.hosts import TorchrunJob

_NO_RANKS = (
    "abreast: under torchrun, `abreast run` runs the script once, as for one device. A script that "
    "sets up DDP needs no abreast: start it with torchrun alone."
)


def run(
    program: Annotated[str, typer.Argument(metavar="SCRIPT", help="The script to run.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed on untouched.")
    ] = None,
    devices: Annotated[
        str | None,
        typer.Option(help=f"The devices to share among, {DEVICE_EXAMPLES}."),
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
    """Run an unchanged script, and share the models that it calls among devices."""
    arguments = arguments or []
    if not module:
        with blaming("SCRIPT"):
            check_script(program, arguments)
    status: str | int | None = None  # As `sys.exit` takes it.

    def exit_code() -> int:
        return status if isinstance(status, int) else bool(status)

    is_under_torchrun = TorchrunJob.is_running()
    if is_under_torchrun:
        with blaming("--devices"):
            devices = join_torchrun_job(devices, exit_code)
    elif devices is not None or devices_from_environment():
        with blaming(DEVICES_VARIABLE if devices is None else "--devices"):
            check_installed(parse_devices(devices))
    try:
        _apply_options(devices, shares)
    except typer.BadParameter as error:
        status = error.exit_code
        raise
    reported = _ReportedModels() if report else None
    finder = ModelFinder(shares, may_reorder=not is_under_torchrun)
    finder.start()

    start = run_module if module else run_script
    try:
        start(program, arguments)
    except SystemExit as request:
        status = request.code
    except CannotRun as error:
        status = typer.BadParameter.exit_code
        raise typer.BadParameter(str(error), param_hint="SCRIPT") from None
    except BaseException as error:
        show_uncaught(error)
        if is_under_torchrun and "variable RANK expected" in str(error):
            print(_NO_RANKS, file=sys.stderr)
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1

    if reported is not None:
        for text in reported.reports():
            print(text, file=sys.stderr)
    if not status:
        finder.say_if_nothing_was_shared(program)
    sys.exit(status)


def _apply_options(spec: str | None, shares: str | None) -> None:
    """Check `--devices` and `--shares`, and install the DataParallel that uses them."""
    devices = None
    if spec is not None:
        with blaming("--devices"):
            devices = parse_devices(spec)
        os.environ[DEVICES_VARIABLE] = spec
    if shares is not None:
        # Without --devices the script chooses them, so any number of shares will do, except none.
        count = len(shares.replace(",", " ").split()) or 2
        if devices is not None:
            count = len(devices)
        with blaming("--shares"):
            parse_shares(shares, count)
    replace_data_parallel(devices, shares)


class _ReportedModels:
    """Keeps the parallelized models alive for their reports."""

    def __init__(self) -> None:
        self._kept: list[nn.Module | str] = []
        """The models in their order. A released model is replaced by its last report."""
        on_parallelize(self._add)
        on_release(self._take_last_report)

    def _add(self, model: nn.Module) -> None:
        self._kept.append(model)

    def _take_last_report(self, model: nn.Module) -> None:
        self._kept = [str(abreast.report(each)) if each is model else each for each in self._kept]

    def reports(self) -> list[str]:
        return [each if isinstance(each, str) else str(abreast.report(each)) for each in self._kept]
