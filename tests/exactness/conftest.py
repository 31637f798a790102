from tests.support.fixtures import parity, setup

__all__ = ["parity", "setup"]
