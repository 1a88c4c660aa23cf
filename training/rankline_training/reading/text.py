"""From a stream of bytes to blocks of whole lines."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator

from rankline_contract.errors import DataError

from .report import Report
from .sources import Part

BLOCK_LETTERS = 1 << 22
MAX_LINE_LETTERS = 1 << 26

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
# Western text has few accents in a row; Cyrillic, Greek and Asian encodings have little else.
_NOT_WESTERN = re.compile("[\udc80-\udcff]{4}|[\udc81\udc8d\udc8f\udc90\udc9d]")
_NOT_ASCII = re.compile("[^\0-\x7f\udc80-\udcff]")
_FIX = "Save it as UTF-8 (for a log, --encoding also names an encoding)."


def blocks(part: Part, encoding: str | None, report: Report) -> Iterator[str]:
    """The part's text in blocks that end in a newline, with every line ending made `\\n`."""
    encoding = encoding or _declared_encoding(part.stream.peek(64)[:64])
    text = io.TextIOWrapper(
        part.stream, encoding or "utf-8", None if encoding else "surrogateescape"
    )
    lines, unicode_seen, western_seen = 0, False, False
    while block := _next_block(text, part.name, lines):
        if not lines and len(re.findall(r"[\x02-\x08\x0e-\x1a]", block[:1000])) > 20:
            raise DataError(f"{part.name} is not a text file. Export it as CSV or Parquet.")
        if not encoding and not block.isascii():
            stray, letter = _STRAY_BYTE.search(block), _NOT_ASCII.search(block)
            unicode_seen, western_seen = unicode_seen or bool(letter), western_seen or bool(stray)
            fault = (stray or letter) if unicode_seen and western_seen else None
            if fault := fault or (stray and _NOT_WESTERN.search(block)):
                line = lines + block.count("\n", 0, fault.start()) + 1
                raise DataError(
                    f"{part.name}, line {line}: the file is neither UTF-8 throughout nor "
                    f"Western European text. {_FIX}"
                )
            if stray:
                report.note("The text is not UTF-8, and was read as Latin-1 (Windows-1252).")
                block = block.encode("utf-8", "surrogateescape").decode("cp1252")
        lines += block.count("\n")
        # Fixed-width exports pad with NULs, and joined files keep a BOM in the middle.
        yield block.replace("\0", "").replace("\ufeff", "")


def _declared_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if re.match(rb"([^\0]\0){4}", start):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(\0[^\0]){4}", start) else None


def _next_block(text: io.TextIOWrapper, name: str, lines: int) -> str:
    try:
        block = text.read(BLOCK_LETTERS)
        rest = text.readline(MAX_LINE_LETTERS + 1) if block else ""
    except UnicodeError as error:
        raise DataError(f"{name} is not valid {text.encoding} text. {_FIX}") from error
    if len(block) - block.rfind("\n") - 1 + len(rest) > MAX_LINE_LETTERS:
        line = lines + block.count("\n") + 1
        raise DataError(
            f"{name}, line {line} is longer than {MAX_LINE_LETTERS:,} characters. "
            "Write one record a line."
        )
    block += rest
    return block if not block or block.endswith("\n") else block + "\n"
