"""Train on several devices with one added line, and get the same numbers as on one."""

from abreast import diagnostics, integrations
from abreast.api import DataParallel, parallelize, release, shutdown
from abreast.devices import parse_devices
from abreast.diagnostics.report import report
from abreast.diagnostics.verify import verify
from abreast.errors import NotSplittable

__all__ = [
    "DataParallel",
    "NotSplittable",
    "parallelize",
    "parse_devices",
    "release",
    "report",
    "shutdown",
    "verify",
]

diagnostics.install()
integrations.install()
