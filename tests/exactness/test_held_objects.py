"""Objects that a library's model holds beside its weights, as sentence-transformers' does."""

import array

import torch

from abreast.mirror.holders import Sealed
from tests.support.training import Net, mlp, score, train


class SavedAsInt(int):
    def __reduce__(self):
        return int, (int(self),)


def test_a_number_that_is_pickled_without_its_class(parity):
    @parity
    def script(wrap):
        size = SavedAsInt(3)
        size.each = 2
        model = wrap(Net(lambda m, x: m.f(x) * m.size * m.size.each, f=mlp(), size=size))
        yield from train(model)


def test_a_large_opaque_object_is_watched_only_once_it_is_used(parity, monkeypatch):
    marked, mark = [], Sealed.mark
    monkeypatch.setattr(Sealed, "mark", lambda self: marked.append(self.value) or mark(self))

    def forward(m, x, at):
        return m.f(x) * (1 if at is None else m.vocabulary[at])

    @parity
    def script(wrap):
        vocabulary = array.array("d", [2.0] * 20_000)
        model = wrap(Net(forward, f=mlp(), vocabulary=vocabulary))
        yield from train(model, lambda: score(model(torch.randn(13, 4), None)), steps=4)
        marked.clear()
        yield from train(model, lambda: score(model(torch.randn(13, 4), None)), steps=1)
        assert not any(each is vocabulary for each in marked)
        for value in 3.0, 4.0:
            vocabulary[7] = value
            yield from train(model, lambda: score(model(torch.randn(13, 4), 7)), steps=2)
