import pytest
from typer.testing import CliRunner

from abreast.cli import app


@pytest.fixture
def command(monkeypatch):
    """Runs `abreast ...` in this process."""
    monkeypatch.delenv("ABREAST_DEVICES", raising=False)
    monkeypatch.setenv("COLUMNS", "200")
    return lambda *arguments: CliRunner().invoke(
        app, list(map(str, arguments)), catch_exceptions=False
    )
