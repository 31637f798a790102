import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread_for_each_replica():
    """Every replica's thread would otherwise start a team of its own, which takes milliseconds."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
