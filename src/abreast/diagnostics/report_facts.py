"""The facts of a report, as plain values. `Report.to_dict()` gives them to the user."""

from typing import TypedDict


class DeviceFacts(TypedDict):
    """What one device has done."""

    device: str
    share: float
    """Its fraction of the rows in the last split call."""
    compute_share: float
    """Its time in forward passes, over the time that one device would need for them all."""
    rows: int
    busy_seconds: float
    peak_bytes: int | None


class CallFacts(TypedDict):
    """What became of the calls of one module or method. See `CallRecord` for the fields."""

    name: str
    calls: int
    split_calls: int
    reason: str | None
    where: str | None
    fix: str | None
    audit: str | None
    whole_seconds: float
    inputs: str | None
    outputs: str | None
    results_on_replicas: int
    came_home: str | None


class GatherFacts(TypedDict):
    """An op for which the batch had to be gathered."""

    op: str
    where: str | None
    bytes: int


class RepeatedFacts(TypedDict):
    """A large op that every replica ran whole."""

    op: str
    where: str | None
    seconds: float


class OptimizerFacts(TypedDict):
    """How gradients were summed and optimizer steps were taken, on NCCL or Gloo."""

    backward_passes: int
    reductions: int
    home_steps: int
    repeated_steps: int
    sharded_steps: int
    reason: str | None
    """Why the weights had to be sent after a step, the last time that this happened."""


class Facts(TypedDict):
    """All that a report shows."""

    model: str
    transport: str | None
    devices: list[DeviceFacts]
    calls: list[CallFacts]
    parallel_fraction: float
    """The fraction of the run's time that was spent in split calls."""
    bytes_moved: int
    optimizer: OptimizerFacts
    gathers: list[GatherFacts]
    repeated: list[RepeatedFacts]
    shared_kernels: list[str]
    advice: list[str]
