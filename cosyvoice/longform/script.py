"""A script, and the files that hold one as it is: lines of text, tables and JSON."""

import csv
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from cosyvoice.errors import CosyVoiceWarning, InputError

MAX_BYTES, _MAX_LINES = 50_000_000, 1_000_000
_OPTIONS = {"instruction": str, "language": str, "speed": float, "seed": int, "duration": float}
_FIELDS = dict.fromkeys(("text", "name", "voice", "transcript", "speaker", "chapter"), str) | _OPTIONS
PLAIN = ("", ".txt", ".text")
_DELIMITERS = ",;\t|"
_LINE_END = re.compile("[\n\x85\u2028\u2029]")
SENTENCE_END = re.compile(r"[.!?…。！？؟।]\W*$")


@dataclass(frozen=True, slots=True)
class Item:
    """A paragraph, a row or a cue."""

    text: str | Iterable[str]  # an iterator's pieces are spoken as they arrive
    line: int = 0  # as an editor shows it; in a file without lines, its place among the items
    file: Path | None = None
    speaker: str | None = None  # a part, which a narrator's `speakers` may give a voice
    voice: str | None = None  # a voice's name, or a recording's path from the folder of `file`
    transcript: str | None = None
    start: float | None = None  # in a timed track, in seconds
    end: float | None = None
    chapter: str | None = None  # the title of the one that begins here
    name: str | None = None  # of its file in a folder, less the suffix
    options: Mapping[str, Any] | None = None  # keywords of `speak`

    @property
    def place(self) -> str:
        unit = "item" if self.file and self.file.suffix.lower() in (".epub", ".docx", ".json") else "line"
        return f"{self.file}, {unit} {self.line}" if self.file else "The text"


@dataclass(frozen=True)
class Script:
    """What is to be spoken, in order."""

    items: list[Item]
    title: str | None = None
    author: str | None = None


def read_text(path: Path, encoding: str | None = None) -> str:
    try:
        with path.open("rb") as file:
            return decode(file.read(MAX_BYTES + 1), path, encoding)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def decode(data: bytes, path: Path, encoding: str | None = None) -> str:
    """With `\\n` for its line ends."""
    import chardet

    if len(data) > MAX_BYTES or max(data.count(b"\n"), data.count(b"\r")) > _MAX_LINES:
        raise InputError(f"{path} has over {MAX_BYTES // 10**6} MB or {_MAX_LINES:,} lines. Split it.")
    in_use = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO
    encoding = (
        encoding or chardet.detect(data, encoding_era=in_use, prefer_superset=True, max_bytes=MAX_BYTES)["encoding"]
    )
    if not encoding:
        raise InputError(f"{path} is not text. If it is, name its encoding with --encoding.")
    try:
        return re.sub("\r+\n|\r", "\n", data.decode(encoding)).removeprefix("\ufeff").removesuffix("\x1a")
    except UnicodeError as error:
        raise InputError(f"{path} is not in {encoding} ({error}). Name its encoding with --encoding.") from None


def read_lines(text: str, path: Path) -> Iterator[Item]:
    """A row for each line, but one for a paragraph whose sentences plainly run across its line ends."""
    number = 1
    for block in re.split(r"(\n\s*\n)", text):
        lines = _LINE_END.split(block.rstrip())
        runs_on = any(after.lstrip()[:1].islower() and not SENTENCE_END.search(one) for one, after in pairwise(lines))
        if runs_on and SENTENCE_END.search(lines[-1]) and min(map(len, lines[:-1])) >= 40:
            lines = [" ".join(block.split())]
        yield from (Item(line, number + index, path) for index, line in enumerate(lines) if line.strip())
        number += len(_LINE_END.findall(block))


def read_json(text: str, path: Path) -> Iterator[Item]:
    """An array of objects or strings, or else one on each line."""
    is_array = path.suffix.lower() == ".json" and text.lstrip().startswith("[")
    records: list[tuple[int, Any]] = []
    for line, content in enumerate([text] if is_array else text.split("\n"), 1):
        try:
            if content.strip():
                records += enumerate(json.loads(content), 1) if is_array else [(line, json.loads(content))]
        except (ValueError, RecursionError) as error:
            line += getattr(error, "lineno", 1) - 1
            raise InputError(f"{path}, line {line} is not a row of JSON: {getattr(error, 'msg', error)}.") from None
    return _rows([(line, {"text": one} if isinstance(one, str) else one) for line, one in records], path)


def read_table(text: str, path: Path) -> Iterator[Item]:
    """One with a `text` column, perhaps under a title, or with a single column."""
    lines, own = text.split("\n"), "\t" if path.suffix.lower() == ".tsv" else ","
    for index, line in enumerate(lines[:10]):
        for delimiter in own + _DELIMITERS:
            header = [cell.strip("\"'\u200b \xa0").lower() for cell in line.split(delimiter)]
            if "text" in header and (len(header) > 1 or not "".join(lines[:index]).strip()):
                return _rows([*_records(lines, index + 1, header, delimiter, path)], path)
    if any(all(delimiter in line for line in lines if line) for delimiter in ";\t|") and text.strip():
        raise InputError(f"{path} has several columns. Head the one to be spoken 'text'.")
    return _rows([*_records(lines, 0, ["text"], own, path)], path)


def _records(lines: list[str], skip: int, header: list[str], delimiter: str, path: Path) -> Iterator[tuple[int, Any]]:
    def reader(start: int, stop: int | None = None, strict: bool = False) -> Any:
        ended = (line + "\n" for line in lines[start:stop])
        return csv.reader(ended, delimiter=delimiter, strict=strict, skipinitialspace=True)

    table, done = reader(skip), skip
    try:
        for cells in table:
            # A quotation mark that is only text would join rows: it never closes, or it encloses their tabs.
            if skip + table.line_num > done + 1 and "\t" in "".join(next(reader(done, skip + table.line_num, True))):
                raise csv.Error("a quotation runs on into later rows; enclose its cell in quotes, and double its own")
            if "".join(cells[len(header) :]).strip():
                raise csv.Error("it has more cells than the header; head the text 'text', and quote one with commas")
            record = {key: cell.strip() for key, cell in zip(header, cells, strict=False) if cell.strip()}
            if record and [cell.lower() for cell in record.values()] != [*record]:  # joined tables repeat the header
                yield done + 1, record
            done = skip + table.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {done + 1} cannot be read: {error}.") from None


def _rows(records: list[tuple[int, Any]], path: Path) -> Iterator[Item]:
    unknown: set[str] = set()
    for line, record in records:
        if not isinstance(record, dict) or record.get("text") is None:
            example = ' A row is like {"text": "Hello."}.' * ("json" in path.suffix.lower())
            raise InputError(f"{Item('', line, path).place} has no text.{example}")
        unknown |= record.keys() - _FIELDS.keys()
        fields: dict[str, Any] = {}
        for key, kind in _FIELDS.items():
            try:
                if (value := record.get(key)) is not None:
                    if isinstance(value, bool | list | dict):
                        raise ValueError
                    # Spreadsheets write 1,5 and 3.0.
                    fields[key] = str(value) if kind is str else kind(str(value).replace(",", ".").removesuffix(".0"))
            except ValueError:
                wanted = {str: "text", int: "a whole number", float: "a number"}[kind]
                raise InputError(f"{Item('', line, path).place}: {key} must be {wanted}.") from None
        options = {key: fields.pop(key) for key in _OPTIONS if key in fields}
        yield Item(line=line, file=path, options=options, **fields)
    if unknown:
        message = f"{path}: ignoring {', '.join(sorted(unknown))}. A row may have: {', '.join(_FIELDS)}."
        warnings.warn(message, CosyVoiceWarning, stacklevel=1)
