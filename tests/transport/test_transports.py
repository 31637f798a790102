"""One suite for every transport: what goes out comes back, and only what must is sent."""

import io
from collections import deque
from functools import partial

import pytest
import torch
from torch import nn

import abreast
from abreast import torch_private
from abreast.pool import pool_for
from abreast.transport import Spec
from abreast.transport.communicator import TeamCommunicator
from abreast.transport.packing import own_copy
from tests.support.setups import SETUPS
from tests.support.training import mlp, train

TENSORS = {
    "plain": lambda n: torch.randn(n, 3),
    "empty": lambda n: torch.randn(0, n),
    "0-dim": lambda n: torch.tensor(n),
    "bool": lambda n: torch.randn(n) > 0,
    "bfloat16": lambda n: torch.randn(n).bfloat16(),
    "complex conjugate": lambda n: torch.randn(n, dtype=torch.complex64).conj(),
    "with gaps": lambda n: torch.randn(n, 9)[:, ::2],
    "expanded": lambda n: torch.randn(3).expand(n, 3),
    "channels last": lambda n: torch.randn(n, 3, 2, 2).to(memory_format=torch.channels_last),
    "sparse": lambda n: torch.randn(n, 5).relu().to_sparse(),
}


@pytest.fixture(params=SETUPS)
def setup(request, monkeypatch):
    return request.param.use(monkeypatch)


def _echo(posted, worker):
    pairs = zip(worker.transport.receive(worker.team, posted), posted.specs, strict=True)
    torch.save([own_copy(*pair, worker.device) for pair in pairs], file := io.BytesIO())
    return file.getvalue()


def test_uneven_shards_of_any_kind_arrive(setup):
    pool = pool_for(tuple(map(torch.device, setup.devices)))
    with pool.session(pool.ranks) as (_, session):
        transport, workers = session.transport, session.team[1:]
        sent = {at: [make(3 * at).to(setup.home) for make in TENSORS.values()] for at in workers}
        posted = transport.prepare_scatter(
            {at: [(x, Spec.of(x)) for x in sent[at]] for at in workers}
        )
        session.send({at: partial(_echo, posted[at]) for at in workers})
        gone = transport.scatter(session.team)
        load = partial(torch.load, map_location="cpu", weights_only=False)
        back = {at: load(io.BytesIO(data)) for at, data in session.values().items()}
        gone()
    assert transport.name == setup.transport
    torch.testing.assert_close(back, sent, rtol=0, atol=0, check_device=False)
    assert back[1][-2].is_contiguous(memory_format=torch.channels_last)
    assert not torch.distributed.is_initialized()


def _trade(transport, peers, rank, device):
    """Each replica sends each other one a different number of bytes, none among them."""
    comm, ranks = TeamCommunicator(rank, len(peers.team)), range(len(peers.team))
    outgoing = [
        torch.full((to * (rank + 1),), 10 * rank + to, device=device).byte() for to in ranks
    ]
    with comm.opened(transport, peers, deque()):
        received = comm.all_to_all("test", outgoing, [rank * (source + 1) for source in ranks])
        parts = {source: received[source].tolist() for source in ranks if source != rank}
        return parts, comm.all_gather("test", torch.tensor([rank], device=device)).tolist()


def _trade_on(worker):
    return _trade(worker.transport, worker, worker.rank, worker.device)


def test_the_collectives_within_a_pass(setup):
    pool = pool_for(tuple(map(torch.device, setup.devices)))
    with pool.session(pool.ranks) as (_, session):
        session.send(dict.fromkeys(session.team[1:], _trade_on))
        found = {0: _trade(session.transport, session, 0, setup.home)} | session.values()
    for rank in pool.ranks:
        parts = {at: [10 * at + rank] * rank * (at + 1) for at in pool.ranks if at != rank}
        assert found[rank] == (parts, [[at] for at in pool.ranks])


def test_weights_that_have_not_changed_are_not_sent(setup, parity):
    if setup.transport == "shared" and not torch_private.CAN_SWAP_MEMORY:
        pytest.skip("this torch cannot move a weight into shared memory")
    frozen = nn.Linear(3, 10_000).requires_grad_(False)
    model = nn.Sequential(mlp(), frozen, nn.AdaptiveAvgPool1d(1))
    abreast.parallelize(model, setup.devices, shares=setup.shares)
    moved = [parity.bytes_moved(model) for _ in train(model, steps=5)]
    assert 0 < moved[-1] - moved[-2] < frozen.bias.nbytes
