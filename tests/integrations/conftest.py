import pytest


@pytest.fixture(scope="package", autouse=True)
def _offline():
    """Otherwise TRL reports each Trainer to its makers, and Transformers downloads kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("USE_HUB_KERNELS", "NO")
        yield
