"""Which devices the user means, whether they exist, and how each worker finds its own."""

from abreast.devices.assignment import DeviceAssignment, assign_device, claim
from abreast.devices.availability import check_available
from abreast.devices.comparison import distinct_gpus, same_model, starting_shares
from abreast.devices.spec import DeviceError, DeviceSpec, parse_devices, parse_shares

__all__ = [
    "DeviceAssignment",
    "DeviceError",
    "DeviceSpec",
    "assign_device",
    "check_available",
    "claim",
    "distinct_gpus",
    "parse_devices",
    "parse_shares",
    "same_model",
    "starting_shares",
]
