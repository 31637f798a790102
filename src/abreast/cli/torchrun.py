"""`abreast run` under torchrun: rank 0 runs the script, and every other rank is a replica."""

import atexit
import os
import sys
from collections.abc import Callable

from abreast.devices import check_available, parse_devices
from abreast.devices.spec import own_part
from abreast.pool import hosts, shutdown


def join_torchrun_job(spec: str | None, status: Callable[[], int]) -> str:
    """Join the torchrun job. On rank 0, return a device list that stands for all ranks.

    Every other rank serves as a replica, and exits without returning.

    Args:
        spec: The devices of this host.
        status: Gives the script's exit status, which is passed to the other ranks at exit.
    """
    own_devices = parse_devices() if spec is None else own_part(parse_devices(spec))
    device = own_devices[0]
    check_available([device])
    job = hosts.TorchrunJob.join()
    if job.rank:
        code = hosts.serve(job, device)
        sys.stderr.flush()
        # Skip Python's shutdown: after a lost link, threads are still blocked in torch's store.
        os._exit(code)
    launcher = hosts.lead(job, device)
    # The script's own exit handlers are registered later, so they run first.
    atexit.register(lambda: launcher.dismiss(status()))
    atexit.register(shutdown)
    return ",".join(map(str, launcher.devices))
