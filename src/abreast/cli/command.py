"""The checks that every command makes before it starts."""

import os
import re
from typing import Any

import torch
from typer.core import TyperCommand

from abreast.cli.options import blaming
from abreast.devices import parse_devices
from abreast.devices.inventory import has_cuda_build
from abreast.devices.spec import devices_from_environment
from abreast.pool.launch import collective_transports
from abreast.pool.worker_set import timeout_seconds

_LIST_ITEM = re.compile(r"([\d.-]+|cpu|cuda:\d+)(\*\d+)?,?")


class CheckedCommand(TyperCommand):
    """A command that exits with status 2 for a list with spaces, or a bad `ABREAST_*` variable."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options_with_a_value = {
            name
            for parameter in self.params
            if not getattr(parameter, "is_flag", True)
            for name in parameter.opts
        }
        words = list(args)
        # The first word that is no option is the script, and those after it are the script's.
        while words and words[0].startswith("-"):
            option, _, value = words.pop(0).partition("=")
            if option in options_with_a_value and not value and words:
                value = words.pop(0)
            items = [value]
            while option in ("--devices", "--shares") and words and _is_list_item(words[0]):
                items.append(words.pop(0))
            if len(items) > 1:
                joined = ",".join(item.rstrip(",") for item in items)
                ctx.fail(f"{option} takes one word. Write {option} {joined}, with no spaces.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            _check_variables(ctx.params.get("devices"))
        except ValueError as error:
            ctx.fail(str(error))
        return super().invoke(ctx)


def _is_list_item(word: str) -> bool:
    """Whether a word looks like a device or a share, and is not the name of a script."""
    return bool(_LIST_ITEM.fullmatch(word)) and word != "--" and not os.path.exists(word)


def _check_variables(spec: str | None) -> None:
    """Raise `ValueError` for an `ABREAST_*` variable that is invalid for these devices."""
    timeout_seconds()  # Reading ABREAST_TIMEOUT checks it.
    # Until devices are named, the transport only has to suit some that this torch can use.
    needs_gpus = os.environ.get("ABREAST_TRANSPORT") == "nccl" and has_cuda_build()
    devices = [torch.device("cuda" if needs_gpus else "cpu")]
    if devices_from_environment():
        devices = parse_devices()
    if spec is not None:
        with blaming("--devices"):
            devices = parse_devices(spec)
    collective_transports(devices, distinct=False)  # This checks ABREAST_TRANSPORT.
