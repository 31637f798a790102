"""The script a worker starts with. It watches its controller even before torch is imported.

Arguments: the controller's process id, the channel's descriptor, the pulse's descriptor, and the
entries of `sys.path`.
"""

import contextlib
import os
import socket
import sys
import threading
import time

PULSE_SECONDS = 0.2


def keep_watch(controller: int, pulse: int) -> None:
    """Write to the pulse to show that this process is not frozen, and exit with the controller.

    End-of-file on the channel is not enough: a forked DataLoader worker keeps the other end open.
    """
    os.set_blocking(pulse, False)
    while os.getppid() == controller:
        with contextlib.suppress(OSError):  # The pipe fills up while the controller is busy.
            os.write(pulse, b".")
        time.sleep(PULSE_SECONDS)
    os._exit(1)


def main() -> None:
    controller, channel, pulse = map(int, sys.argv[1:4])
    threading.Thread(target=keep_watch, args=(controller, pulse), daemon=True).start()
    sys.path[:] = sys.argv[4:]
    from abreast.pool.worker import serve

    serve(socket.socket(fileno=channel), pulse)
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
