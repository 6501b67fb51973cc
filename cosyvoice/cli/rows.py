"""The rows of a batch: a file's lines, or the records of JSON Lines or CSV."""

import csv
import io
import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cosyvoice.cli.text_input import read_lines, read_raw_text
from cosyvoice.errors import CosyVoiceWarning, InputError

_WORDS = ("text", "name", "voice", "transcript", "instruction", "language")
_NUMBERS = ("speed", "seed", "duration")
_PLAIN_NAME = re.compile(r'(?!(?i:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)|\.)[^\x00-\x1f\ud800-\udfff/\\:*?"<>|]+')
_MAX_NAME_BYTES = 200


@dataclass(frozen=True)
class Row:
    line: int  # as an editor shows it
    name: str  # of its file, less the suffix
    text: str
    voice: str | None
    transcript: str | None
    keywords: dict[str, Any]  # of `speak`


def read_rows(path: str, encoding: str | None, format: str) -> list[Row]:
    """A fault of the file's form refuses all of it, before any speech is made."""
    records = dict(_records(path, encoding))
    if unknown := {key for record in records.values() for key in record} - {*_WORDS, *_NUMBERS}:
        message = f"{path}: ignoring {', '.join(sorted(unknown))}. A row may have: {', '.join(_WORDS + _NUMBERS)}."
        warnings.warn(message, CosyVoiceWarning, stacklevel=1)
    rows: dict[str, Row] = {}
    for line, record in records.items():
        try:
            row = _row(line, record, format)
            if (other := rows.setdefault(row.name.casefold(), row)) is not row:
                raise InputError(f"The name {row.name!r} is that of line {other.line} too.")
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
    return [*rows.values()]


def _records(path: str, encoding: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    suffix = Path(path).suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        return _json_records(path, read_raw_text(path, encoding))
    if suffix in (".csv", ".tsv"):
        text = read_raw_text(path, encoding)
        for delimiter in ",;\t":
            if "text" in (cell.strip('" ').lower() for cell in re.split("[\r\n]", text)[0].split(delimiter)):
                return _table_records(path, text, delimiter)
    return ((line, {"text": text}) for line, text in read_lines(path, encoding).items())


def _json_records(path: str, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, content in enumerate(re.split("\r\n?|\n", text), 1):
        if content.strip():
            try:
                record = json.loads(content)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {line} is not JSON: {getattr(error, 'msg', error)}.") from None
            if not isinstance(record, dict):
                raise InputError(f'{path}, line {line}: Write each row as an object, such as {{"text": "Hello."}}.')
            yield line, record


def _table_records(path: str, text: str, delimiter: str) -> Iterator[tuple[int, dict[str, Any]]]:
    # Programs that write tabs do not quote, so there a quotation mark is text.
    is_quoted = delimiter != "\t" or bool(re.search('""|\t"[^"\t]*[\n\t]', text))
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    table, line = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, quoting=quoting, strict=True), 1
    try:
        header = [cell.strip('" ').lower() for cell in next(table)]
        line = table.line_num + 1
        for cells in table:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error("it has more cells than the header; put a text with commas in quotation marks")
            if record := {key: cell.strip() for key, cell in zip(header, cells, strict=False) if cell.strip()}:
                yield line, record
            line = table.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line} cannot be read: {error}.") from None


def _row(line: int, record: dict[str, Any], format: str) -> Row:
    fields = {key: _value(key, value) for key in _WORDS + _NUMBERS if (value := record.get(key)) is not None}
    if "text" not in fields:
        raise InputError("The row has no text.")
    name = fields.pop("name", f"{line:05}").removesuffix(f".{format}")
    if not _PLAIN_NAME.fullmatch(name) or len(name.encode()) > _MAX_NAME_BYTES:
        raise InputError(f"The name {name!r} is not a plain file name of up to {_MAX_NAME_BYTES} bytes.")
    return Row(line, name, fields.pop("text"), fields.pop("voice", None), fields.pop("transcript", None), fields)


def _value(key: str, value: Any) -> Any:
    try:
        if isinstance(value, str | int | float) and not isinstance(value, bool):
            return str(value) if key in _WORDS else int(str(value)) if key == "seed" else float(value)
    except (ValueError, OverflowError):
        pass
    kind = "text" if key in _WORDS else "a whole number" if key == "seed" else "a number"
    raise InputError(f"{key} must be {kind}, not {value!r:.40}.")
