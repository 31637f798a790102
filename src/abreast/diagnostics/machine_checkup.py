"""A whole checkup: the machine's facts, what follows from them, and a live test of workers."""

from dataclasses import asdict, dataclass

import torch

from abreast import pool
from abreast.devices import DeviceError, DeviceSpec, check_available, parse_devices
from abreast.diagnostics.machine import Machine, inspect_machine
from abreast.diagnostics.machine_checks import Finding, check_machine

_NARROW_IT_DOWN = (
    "Try two devices at a time with --devices to find the one at fault. Between GPUs, "
    "NCCL_DEBUG=INFO shows more."
)


@dataclass(frozen=True)
class LiveTest:
    """What was measured by starting workers and sending them data."""

    devices: list[str]
    transport: str
    start_seconds: float
    round_trip_seconds: float
    bytes_per_second: float


@dataclass(frozen=True)
class Checkup:
    """All that `abreast doctor` shows."""

    machine: Machine
    live_test: LiveTest | None
    findings: list[Finding]

    @property
    def healthy(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)

    def to_dict(self) -> dict[str, object]:
        return {"healthy": self.healthy, **asdict(self)}


def check_up(spec: DeviceSpec = None) -> Checkup:
    """Inspect the machine, and test workers on these devices. A single device is used twice."""
    # The facts come first, so that our own workers do not count as other users of the GPUs.
    machine = inspect_machine()
    findings = check_machine(machine)
    try:
        devices = parse_devices(spec)
        check_available(devices)
    except DeviceError as error:
        findings.append(Finding("error", str(error), "Correct --devices or ABREAST_DEVICES."))
        return Checkup(machine, None, findings)
    live_test, live_findings = _test_live(devices if len(devices) > 1 else devices * 2)
    return Checkup(machine, live_test, findings + live_findings)


def _test_live(devices: list[torch.device]) -> tuple[LiveTest | None, list[Finding]]:
    names = [str(device) for device in devices]
    try:
        probe = pool.probe(devices)
    except Exception as error:
        message = f"The live test on {', '.join(names)} failed: {type(error).__name__}: {error}"
        return None, [Finding("error", message, _NARROW_IT_DOWN)]
    live_test = LiveTest(
        names,
        probe.transport,
        probe.start_seconds,
        probe.round_trip_seconds,
        probe.bytes_per_second,
    )
    return live_test, [Finding("warning", note, _NARROW_IT_DOWN) for note in probe.notes]
