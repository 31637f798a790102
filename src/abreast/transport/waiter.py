"""Waits for a GPU in a way that Ctrl-C and a worker's death can end."""

import queue
import threading
from collections.abc import Callable

import torch

_CHECK_SECONDS = 0.1

_Answer = queue.SimpleQueue[Exception | None]


class DeviceWaiter:
    """A thread that blocks in CUDA, so that the caller does not have to.

    `Event.synchronize` cannot be interrupted, and behind a collective with a dead peer it never
    returns. Polling `Event.query` is no better: it holds the GIL, and it blocks while another
    thread has the driver's lock, as a thread does that frees memory behind that collective. The
    thread that would abort the collective could then never run.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._requests: queue.SimpleQueue[tuple[torch.cuda.Event, _Answer] | None]
        self._requests = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name="abreast-waiter", daemon=True)
        self.thread.start()

    def wait(self, check: Callable[[], None]) -> None:
        """Wait for all that is queued on the current stream, or until `check` raises."""
        answer: _Answer = queue.SimpleQueue()
        self._requests.put((torch.cuda.current_stream(self._device).record_event(), answer))
        while True:
            try:
                error = answer.get(timeout=_CHECK_SECONDS)
                break
            except queue.Empty:
                pass
            check()
        if error is not None:
            raise error

    def close(self) -> None:
        """End the thread. If it is stuck in the driver, it is left behind."""
        self._requests.put(None)
        self.thread.join(1)

    def _serve(self) -> None:
        for event, answer in iter(self._requests.get, None):
            try:
                # A new thread's current device is cuda:0, where CUDA would make a context.
                torch.cuda.set_device(self._device)
                event.synchronize()
            except Exception as error:  # A kernel has failed on this device.
                answer.put(error)
            else:
                answer.put(None)
