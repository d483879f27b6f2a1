"""Data files, read a piece at a time: plain text, or records in JSONL, JSON or Parquet."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from narrowcast import extras
from narrowcast.errors import ArgumentError

Record = tuple[str, object]  # where it stands, for an error, and what it holds

_PIECE = 2**16  # characters
_PARQUET_ROWS = 256
_LAST_WORD_BREAK = re.compile(r".*\w(?= \w)", re.DOTALL)
_RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
_OTHER_DATA_SUFFIXES = (".csv", ".tsv", ".arrow", ".gz", ".zst", ".zip", ".bz2", ".xz")


def holds_records(path: Path) -> bool:
    """Otherwise it is plain text."""
    if not path.is_file():
        raise ArgumentError(f"{path} is not a file")
    if path.suffix.lower() in _OTHER_DATA_SUFFIXES:
        raise ArgumentError(f"{path} is a {path.suffix} file; give plain text, or uncompressed JSONL, JSON or Parquet")
    return path.suffix.lower() in _RECORD_SUFFIXES


def text_pieces(path: Path) -> Iterator[str]:
    """Cut between two words where there are any, so that the tokens are those of the whole text."""
    with path.open(encoding="utf-8-sig") as text:
        rest = ""
        try:
            while read := text.read(_PIECE):
                rest += read
                cut = found.end() if (found := _LAST_WORD_BREAK.match(rest)) else len(rest)
                yield rest[:cut]
                rest = rest[cut:]
        except UnicodeDecodeError as error:
            raise ArgumentError(f"{path} is not UTF-8 text: {error.reason}") from error
        yield rest


def records(path: Path) -> Iterator[Record]:
    if path.suffix.lower() == ".parquet":
        return _parquet_records(path)
    return _json_records(path) if path.suffix.lower() == ".json" and not _is_jsonl(path) else _jsonl_records(path)


def _is_jsonl(path: Path) -> bool:
    """`datasets` writes a record a line whatever the file is called."""
    with path.open("rb") as file:
        lines = filter(bytes.strip, file)
        first, second = next(lines, b""), next(lines, b"")
    return bool(second) and first.rstrip().endswith(b"}") and not first.removeprefix(b"\xef\xbb\xbf").startswith(b"[")


def _jsonl_records(path: Path) -> Iterator[Record]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.removeprefix(b"\xef\xbb\xbf").strip():
                yield f"{path}, line {number}", _parsed(line.rstrip(), path, number)


def _json_records(path: Path) -> Iterator[Record]:
    whole = _parsed(path.read_bytes(), path, 1)
    for number, record in enumerate(whole if isinstance(whole, list) else [whole], 1):
        yield f"{path}, record {number}", record


def _parsed(data: bytes, path: Path, first_line: int) -> object:
    try:
        return json.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = first_line + data.count(b"\n", 0, error.start)
        raise ArgumentError(f"{path}, line {line} is not UTF-8 text: {error.reason}") from error
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ArgumentError(f"{path}, line {line} is not JSON: {error.msg} (column {error.colno})") from error
    except (ValueError, RecursionError) as error:  # a number or a nesting past Python's limits
        raise ArgumentError(f"{path}, from line {first_line}, cannot be read as JSON: {error}") from error


def _parquet_records(path: Path) -> Iterator[Record]:
    pyarrow = extras.require("pyarrow", "parquet")
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:  # or a row group is read whole
            rows = (row for batch in file.iter_batches(_PARQUET_ROWS) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ArgumentError(f"{path} cannot be read as Parquet: {error}") from error
