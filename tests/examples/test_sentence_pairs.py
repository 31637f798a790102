import runpy

import pytest

from tests.examples.conftest import EXAMPLES

read_pairs = runpy.run_path(str(EXAMPLES / "sentence_pairs.py"))["read_pairs"]

LINES = [
    '{"sentence1": "A café.", "sentence2": "It\u2028is open", "label": "Neutral"}',
    '{"label": 0, "sentence1": "Rain", "sentence2": "Sun", "id": 7}',
]
PAIRS = [(["a", "café", "."], ["it", "is", "open"], "neutral"), (["rain"], ["sun"], "0")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("between", ["\n", "\r\n", "\r", "\n\n  \n", "\n\ufeff"])
def test_the_file_reads_the_same_however_it_was_saved(tmp_path, encoding, between):
    (tmp_path / "pairs").write_bytes((between.join(LINES) + between).encode(encoding))
    assert read_pairs(tmp_path / "pairs") == PAIRS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"sentence1": "a",', "not JSON at column 19"),
        (b'["a", "b", 1]', "not a JSON object"),
        (b'{"sentence1": "a", "label": null}', "no 'sentence2' or 'label'"),
        (b'{"sentence1": "a", "sentence2": 5, "label": 1}', "'sentence2' is 5"),
        (b'{"sentence1": "a", "sentence2": "b", "label": 0.5}', "the label is 0.5"),
        (b'{"sentence1": "caf\xe9", "sentence2": "b", "label": 1}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "pairs").write_bytes(LINES[0].encode() + b"\r\n\r\n" + line)
    with pytest.raises(ValueError, match=f"pairs, line 3: {message}"):
        read_pairs(tmp_path / "pairs")


def test_missing_and_empty_files(tmp_path):
    with pytest.raises(ValueError, match="No such file"):
        read_pairs(tmp_path / "pairs")
    (tmp_path / "pairs").write_text("\n")
    with pytest.raises(ValueError, match="is empty"):
        read_pairs(tmp_path / "pairs")
