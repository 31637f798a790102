"""Moves tensors between replicas. Knows nothing of models, processes or messages."""

from abreast.transport.interface import Arrivals, Parcel, Peers, SharedTensor, Team, Transport
from abreast.transport.packing import Spec

__all__ = ["Arrivals", "Parcel", "Peers", "SharedTensor", "Spec", "Team", "Transport"]
