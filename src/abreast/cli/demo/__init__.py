"""`abreast demo`: one model trained twice, on one device and on several."""

from abreast.cli.demo.command import demo

__all__ = ["demo"]
