"""The Python in the manual runs, each page from top to bottom, and its links lead somewhere."""

import functools
import re
from pathlib import Path

import pytest
import torch.distributed as dist
import torch.distributed.nn  # noqa: F401  Imported later, it would hold on to a page's process group.

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
CODE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if CODE.search(p.read_text())], ids=lambda p: p.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ABREAST_DEVICES", "cpu*2")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    job_of_one = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    monkeypatch.setattr(
        dist, "init_process_group", functools.partial(dist.init_process_group, **job_of_one)
    )
    exec(compile("\n".join(CODE.findall(page.read_text())), page, "exec"), {"__name__": "__main__"})


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = CODE.sub("", page.read_text())
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
