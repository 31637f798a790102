"""The text that the demo learns from."""

import codecs
import sysconfig
from pathlib import Path

_MAX_BYTES = 2_000_000  # Far more than a demo gets through.


class UnusableText(ValueError):
    """There is no text to learn from, or too little."""


def standard_library_text() -> bytes:
    folder = Path(sysconfig.get_path("stdlib"))
    text = b""
    for path in sorted(folder.glob("[a-z]*.py")):
        text += path.read_bytes()
        if len(text) >= _MAX_BYTES:
            break
    if not text:
        raise UnusableText(f"This Python has no source files in {folder}. Name a text file.")
    return text


def read_text(path: Path, at_least: int) -> bytes:
    """Read the start of a text file, with Unix line ends and without a byte-order mark."""
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES)
    except OSError as error:
        raise UnusableText(f"Cannot read {path}: {error.strerror}. Name a text file.") from None
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = text.decode("utf-16", errors="replace").encode()
    text = text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n").strip()
    if len(text) < at_least:
        problem = f"has only {len(text)} bytes of text" if text else "is empty"
        raise UnusableText(f"{path} {problem}. Name a file of at least {at_least} bytes.")
    return text
