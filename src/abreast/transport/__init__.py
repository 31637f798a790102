"""Moves tensors between replicas. Knows nothing of models, processes or messages."""

from abreast.transport.interface import Arrivals, Parcel, Peers, Team, Transport, Weight
from abreast.transport.packing import Spec

__all__ = ["Arrivals", "Parcel", "Peers", "Spec", "Team", "Transport", "Weight"]
