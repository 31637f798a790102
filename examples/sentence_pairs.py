"""Reads sentence pairs from a JSON Lines file, for sentence_vae.py.

Each line is an object with "sentence1", "sentence2" and "label". The sample beside this file is
made up: a language model wrote and labelled it.
"""

import codecs
import json
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import regex

SAMPLE = Path(__file__).with_suffix(".jsonl")
_FORM = 'Each line must be like {"sentence1": "...", "sentence2": "...", "label": "..."}.'
# In Python's own `re`, \w leaves out combining marks, which cuts Hindi or Thai words to pieces.
_WORD = r"\w+|\X(?<!\s)"
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_INVISIBLE = regex.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")


class Pair(NamedTuple):
    sentence1: list[str]
    sentence2: list[str]
    label: str


def read_pairs(path):
    """Return the file's pairs as lower-case words, or raise a ValueError that names the line."""
    pairs = []
    # Not splitlines(), which also splits at characters that JSON allows inside a string.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", _read_text(path)), start=1):
        # Files joined with `cat` have a byte-order mark at each seam.
        if line := line.lstrip("\ufeff").strip():
            try:
                pairs.append(_parse(line))
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}. {_FORM}") from None
    if not pairs:
        raise ValueError(f"{path} is empty. {_FORM}")
    return pairs


def _read_text(path):
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8")
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {number}: not UTF-8. Save the file as UTF-8.") from None


def _parse(line):
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON at column {error.colno} ({error.msg})") from None
    if not isinstance(record, dict):
        raise ValueError("not a JSON object")
    if missing := [key for key in Pair._fields if record.get(key) in (None, "")]:
        raise ValueError(f"no {' or '.join(map(repr, missing))}")
    if not isinstance(record["label"], str | int):
        raise ValueError(f"the label is {record['label']!r}, not a name or a whole number")
    label = " ".join(_normalized(str(record["label"])).split())
    if not label:
        raise ValueError("the label is blank")
    if regex.search(r"\p{Cc}", label):
        raise ValueError(f"the label {label!r} has a control character")
    return Pair(_words(record, "sentence1"), _words(record, "sentence2"), label)


def _words(record, key):
    text = record[key]
    words = regex.findall(_WORD, _normalized(text)) if isinstance(text, str) else []
    if not words:
        raise ValueError(f"{key!r} is {text!r}, not a sentence")
    return words


def _normalized(text):
    """One spelling for texts that look the same: lower case, composed accents, plain quotes."""
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).lower().translate(_QUOTES)
