"""Passes the environment variables of NCCL that the script sets on to workers that already run.

All ranks have to agree on most of them, or NCCL fails to connect or hangs. A worker inherits them
only if it starts later, and on this host. Variables that the script has not touched stay as each
host has them, since some name a host's own network card.
"""

import os
from collections.abc import Collection, Mapping

Changes = dict[str, str | None]
"""Each variable's new value, or None if it has been removed."""


def _read() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if k.startswith(("NCCL_", "TORCH_NCCL_"))}


_AT_IMPORT = _read()


class NcclVariables:
    """Tracks the changes to NCCL's variables that one generation of workers has yet to be told.

    Args:
        own: The variables that the launcher sets for the workers, and that are not passed on.
    """

    def __init__(self, own: Collection[str]) -> None:
        self._own = {"NCCL_HOSTID", *own}
        self._held = [_AT_IMPORT, _read()]
        """The values that workers may have started with: on other hosts, and on this one."""

    def take_changes(self) -> Changes:
        """Return what has changed since the workers started, or since the last call."""
        now = _read()
        held = self._held
        self._held = [now]
        names = set(now).union(*held) - self._own
        return {x: now.get(x) for x in names if any(each.get(x) != now.get(x) for each in held)}


def apply(changes: Mapping[str, str | None], worker: object) -> None:
    """Make the changes in a worker's environment."""
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
