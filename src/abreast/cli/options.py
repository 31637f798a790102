"""What the commands share in reading their options."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from abreast.cli.target import CannotRun
from abreast.devices import DeviceError

DEVICE_EXAMPLES = "such as 0,1 or 0-3 or 'cpu*2'"


@contextmanager
def blaming(option: str) -> Iterator[None]:
    """Turn a mistake in `option` into a usage error, with no traceback."""
    try:
        yield
    except (DeviceError, CannotRun) as error:
        raise typer.BadParameter(str(error), param_hint=option) from None
