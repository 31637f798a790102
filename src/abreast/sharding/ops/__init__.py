"""The table of rules, one file for each family. Importing a file registers its rules."""

from abreast.sharding.ops import metadata, pointwise, random

__all__ = ["metadata", "pointwise", "random"]
