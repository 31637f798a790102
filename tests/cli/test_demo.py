import codecs
import re

import pytest
import torch

import abreast
from abreast.cli.demo.text import read_text

TEXT = "Café au lait.\nA second line of text.\n" * 4


def test_the_demo_shares_the_work_and_the_losses_agree(command):
    result = command("demo", "--devices", "cpu*2", "--steps", 5)
    assert result.exit_code == 0, result.output
    assert re.search(r"Rows per device +80 \+ 80", result.output)
    losses = re.findall(r"^ +\d +(\d\.\d{6}) +(\d\.\d{6})", result.output, re.MULTILINE)
    one, several = zip(*[map(float, pair) for pair in losses], strict=True)
    assert several == pytest.approx(one, abs=1e-4)
    assert one[-1] < one[0] - 0.3


@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_the_demo_fails_when_the_losses_disagree(command, monkeypatch, tmp_path, factor):
    parallelize = abreast.parallelize

    def faulty(model, *arguments, **options):
        with torch.no_grad():
            model.head[1].weight.mul_(factor)
        return parallelize(model, *arguments, **options)

    monkeypatch.setattr(abreast, "parallelize", faulty)
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    result = command("demo", "--devices", "cpu", "--steps", 2, "--data", tmp_path / "text")
    assert result.exit_code == 1
    assert "The losses disagree" in result.output


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b"\r\n", "is empty"),
        (b"too short", "has only 9 bytes of text. Name a file of at least 65"),
    ],
)
def test_unusable_data_is_explained(command, tmp_path, content, message):
    path = tmp_path / "text"
    if content is not None:
        path.write_bytes(content)
    result = command("demo", "--devices", "cpu*2", "--data", path)
    assert result.exit_code == 2
    assert str(path) in result.output
    assert message in result.output


def test_bad_devices_are_explained(command):
    result = command("demo", "--devices", "2")
    assert result.exit_code == 2
    assert "ambiguous" in result.output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    assert read_text(tmp_path / "text", at_least=65) == TEXT.strip().encode()
