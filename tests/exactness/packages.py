"""Makes Python modules for a test: as a user's own files, or as if pip had installed them."""

import importlib
import itertools
import os
import sys
import textwrap

import pytest

_numbers = itertools.count()


@pytest.fixture
def make_module(tmp_path, monkeypatch):
    """Gives a function that writes a module with a new name, and imports it."""
    names = []

    def make(source, *, installed=True, imported=True):
        folder = tmp_path / ("site-packages" if installed else "project")
        if not folder.exists():
            folder.mkdir()
            monkeypatch.syspath_prepend(folder)
        names.append(name := f"made_{os.getpid()}_{next(_numbers)}")
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return importlib.import_module(name) if imported else name

    yield make
    for name in names:
        sys.modules.pop(name, None)
