"""What the commands share in reading their options."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from abreast.devices import DeviceError

DEVICE_EXAMPLES = "such as 0,1 or 0-3 or 'cpu*2'"


@contextmanager
def blaming(option: str) -> Iterator[None]:
    """Turn a `DeviceError` into a usage error about `option`, with no traceback."""
    try:
        yield
    except DeviceError as error:
        raise typer.BadParameter(str(error), param_hint=option) from None
