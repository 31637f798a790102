import json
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
        (b'{"sentence1": "a", "sentence2": "b", "label": " \\u200b"}', "the label is blank"),
        (b'{"sentence1": "a", "sentence2": "b", "label": "x\\u0000"}', "the label .* a control"),
        (b'{"sentence1": "caf\xe9", "sentence2": "b", "label": 1}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "pairs").write_bytes(LINES[0].encode() + b"\r\n\r\n" + line)
    with pytest.raises(ValueError, match=f"pairs, line 3: {message}"):
        read_pairs(tmp_path / "pairs")


def read_one(folder, sentence, label):
    record = {"sentence1": sentence, "sentence2": "b", "label": label}
    (folder / "pairs").write_text(json.dumps(record))
    return read_pairs(folder / "pairs")[0]


@pytest.mark.parametrize("label", ["n\u00e9gatif", "ne\u0301gatif", " NE\u0301GATIF\u00a0"])
def test_a_label_is_one_class_however_it_is_spelt(tmp_path, label):
    assert read_one(tmp_path, "a", label).label == "n\u00e9gatif"


@pytest.mark.parametrize("words", [["हिन्दी", "भाषा", "।"], ["مَرْحَبًا", "!"], ["q\u0303a", "."]])
def test_combining_marks_stay_in_their_words(tmp_path, words):
    assert read_one(tmp_path, " ".join(words[:-1]) + words[-1], "a").sentence1 == words


def test_curly_quotes_and_wide_letters_are_the_plain_ones(tmp_path):
    assert read_one(tmp_path, "It\u2019s", "\uff41") == read_one(tmp_path, "It's", "a")


def test_missing_and_empty_files(tmp_path):
    with pytest.raises(ValueError, match="No such file"):
        read_pairs(tmp_path / "pairs")
    (tmp_path / "pairs").write_text("\n")
    with pytest.raises(ValueError, match="is empty"):
        read_pairs(tmp_path / "pairs")
