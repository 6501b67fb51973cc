"""What the commands read: text as it arrives, in the encodings that editors produce, and the rows of a batch."""

import argparse
import codecs
import csv
import io
import json
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from cosyvoice.errors import CosyVoiceWarning, InputError

_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    "\ufeff".encode(name): name for name in ("utf-32-le", "utf-32-be", "utf-8", "utf-16-le", "utf-16-be", "gb18030")
}
_ASCII_TEXT = re.compile(rb"[\t-\r -~]*")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")
_ENDS = tuple("\n .!?。！？")
_ENOUGH_BYTES = 32  # to judge an encoding by, unless the writer has paused at the end of a word or sentence
_ENOUGH_FOR_LEGACY = 1024
_MIN_FAMILIARITY = 0.8
# The first bytes under which each national standard keeps its everyday characters.
_EVERYDAY = {"gb2312": (0xB0, 0xD7), "big5": (0xA4, 0xC6), "shift_jis": (0x88, 0x98)}
_DOUBLE_BYTE = ["gb18030", "cp949", "euc_jp", "cp932", "cp950"]
_SINGLE_BYTE = [*(f"cp125{digit}" for digit in "20134567"), "cp874", "koi8_r", "iso8859_2", "mac_roman"]
# What a short text does not come to hold by accident.
_TELLING = {
    "cp949": r"\A(?=[\s -~가-힣]*\Z)[\s\S]*[가-힣] [가-힣]+[다요까][.?!]",
    "cp932": "[ぁ-ん]{3}",
    "euc_jp": "[ぁ-ん]{3}",
    "cp950": "[\u4e00-\u9fff]{4}[，。]",
}
_WESTERN_ALPHABETS = ("àâçéèêëîïôùûüœ", "äöüßé", "áéíóúñü¿¡ºª", "áàâãçéêíóôõúºª", "àèéìòù", "åäöé", "æøåé")
_REMEDY = "Name its encoding with --encoding, or save it as plain text in UTF-8."

_SPREADSHEET = "a spreadsheet", "Copy the column to be spoken into a .txt file"
_WORD = "a word processor's document", "Save it as plain text (.txt)"
# What such a file starts with, what it is, and what to do.
_DOCUMENTS = (
    (rb"\s*%PDF-", "a PDF", "Take its text out first, as with pdftotext"),
    (rb"(?:\xef\xbb\xbf)?\{\\rtf", "an RTF document", _WORD[1]),
    (
        rb"PK\x03\x04.{26}mimetypeapplication/epub",
        "an EPUB book",
        "Convert it to plain text, as with pandoc or Calibre",
    ),
    (rb"PK\x03\x04.*(?:xl/workbook|opendocument\.spreadsheet)|\xd0\xcf\x11\xe0.*W\0o\0r\0k\0b\0o\0o\0k", *_SPREADSHEET),
    (rb"PK\x03\x04.*word/|\xd0\xcf\x11\xe0.*W\0o\0r\0d\0D", "a Word document", _WORD[1]),
    (rb"PK\x03\x04.*opendocument\.text", *_WORD),
    (rb"PK\x03\x04|\xd0\xcf\x11\xe0", "a Word, spreadsheet or other office file, or an archive", _WORD[1]),
)
_HTML = (".html", ".htm", ".xhtml")
MARKED_UP = (*_HTML, ".md", ".markdown", ".srt", ".vtt")
# The markup that runs over several lines, which a line by itself would not show to be any.
_ACROSS_LINES = re.compile(
    r"\A---\n[\w-]+:.*?\n(?:---|\.\.\.)$|\AWEBVTT.*?\n$|^(?:[^\n]+\n)?[\d:.,]+ --> [^\n]*"
    r"|<!--.*?(?:-->|\Z)|<(style|script|think|svg|title)\b.*?(?:</\1>|\Z)|<\w+\s[^<>]*=[^<>]*>",
    re.DOTALL | re.MULTILINE | re.IGNORECASE,
)
_TEXT_FIELDS = ("text", "name", "voice", "transcript", "instruction", "language")
_FIELDS = (*_TEXT_FIELDS, "speed", "seed", "duration")
_PLAIN_NAME = re.compile(r'(?!(?i:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)|\.)[^\x00-\x1f\ud800-\udfff/\\:*?"<>|]+')
_MAX_NAME_BYTES = 200


def add_encoding_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", type=_known_encoding, help="of the text, such as cp1252 (default: told from it)")


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)  # unlike a look-up, this refuses codecs that are not for text
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{name!r} is not known; give one such as cp1252, shift_jis or big5") from None
    return name


def read_raw_text(path: str, encoding: str | None = None) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            return "".join(read_text(file, encoding))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def read_text_file(path: str, encoding: str | None = None) -> str:
    """A file's whole text, with `\\n` for its line ends."""
    text = re.sub("\r\n?|[\x85\u2028\u2029]", "\n", read_raw_text(path, encoding))
    return _only_column(path, text) if Path(path).suffix.lower() in (".csv", ".tsv") else text


def read_document(path: str, encoding: str | None = None) -> str:
    """The text for the frontend, which reads markup but cannot know that a file's line ends are only HTML's layout."""
    text = read_text_file(path, encoding)
    is_html = Path(path).suffix.lower() in _HTML and "<pre" not in text.lower()
    return text.replace("\n", " ") if is_html else text


def read_lines(path: str, encoding: str | None = None) -> dict[int, str]:
    """The lines that are not blank, by the numbers that an editor shows."""
    text = read_text_file(path, encoding)
    if Path(path).suffix.lower() in MARKED_UP:
        text = _ACROSS_LINES.sub(lambda found: " " + "\n" * found[0].count("\n"), text)
    return {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip("\x1a \t").strip()}


def _only_column(path: str, text: str) -> str:
    try:
        tables = [list(csv.reader(io.StringIO(text), delimiter=delimiter)) for delimiter in ",;\t"]
    except csv.Error as error:
        raise InputError(f"{path} is not a readable spreadsheet ({error}). {_SPREADSHEET[1]}.") from None
    if any(sum(map(bool, row)) > 1 for row in tables[0]) or any(
        rows and all(len(row) > 1 for row in rows if row) for rows in tables[1:]
    ):
        raise InputError(
            f"{path} is {_SPREADSHEET[0]} with several columns. {_SPREADSHEET[1]}, or head it 'text' for batch."
        )
    return "\n".join(" ".join("".join(row).split()) for row in tables[0])


def read_text(stream: BinaryIO, encoding: str | None = None) -> Iterator[str]:
    """Yield the text of some bytes. UTF-8, UTF-16, GB18030 and a named encoding do not wait for more of them."""
    blocks = iter(partial(getattr(stream, "read1", stream.read), 1 << 16), b"")
    held, position = b"", 0
    for block in blocks:
        held += block
        if position == 0:
            _refuse_documents(held)
        if encoding:
            break
        if _ASCII_TEXT.fullmatch(held):  # the same in nearly every encoding, so the choice can wait
            if position or not _may_begin_utf16(held):
                yield held.decode()
                held, position = b"", position + len(held)
        elif encoding := _encoding(held, at_start=position == 0, final=False):
            break
    else:
        encoding = encoding or _encoding(held, at_start=position == 0, final=True)
        blocks = iter(())
    assert encoding
    yield from _decode(chain([held], blocks), encoding, position)


def _refuse_documents(start: bytes) -> None:
    for signature, name, remedy in _DOCUMENTS:
        if re.match(signature, start, re.DOTALL):
            raise InputError(f"The input is {name}, not plain text. {remedy}.")


def _decode(blocks: Iterator[bytes], encoding: str, position: int) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)()
    mark = "" if position else "\ufeff"
    for block in chain(blocks, [None]):
        position += len(block or b"")
        try:
            text = decoder.decode(block or b"", final=block is None)
        except UnicodeDecodeError as error:
            fault = "ends in the middle of a character" if block is None else "is damaged or changes its encoding"
            offset = position - len(error.object) + error.start
            raise InputError(
                f"The text is read as {encoding.upper()} but {fault} at byte {offset}. {_REMEDY}"
            ) from None
        except UnicodeError as error:
            raise InputError(f"The text cannot be read as {encoding.upper()}: {error}. {_REMEDY}") from None
        if "\0" in text:
            raise _binary()
        if text:
            text, mark = text.removeprefix(mark), ""
        if text:
            yield text


def _encoding(data: bytes, *, at_start: bool, final: bool) -> str | None:
    """The encoding of `data`, or None if more bytes are needed to tell.

    charset-normalizer needs a few sentences and misjudges short Chinese, so it is asked only when none of the encodings
    that must stream gives everyday characters, or when another would too.
    """
    if at_start:
        if not final and any(mark.startswith(data) and mark != data for mark in _MARKS):
            return None
        for mark, name in _MARKS.items():
            if data.startswith(mark):
                return name
    settled = final or len(data.lstrip(bytes(range(32, 127)))) >= _ENOUGH_BYTES
    utf8 = _reading(data, "utf-8", final)
    if utf8 and _is_accident(utf8) and _familiarity(_reading(data, "gb18030", final) or "", "gb18030") == 1:
        utf8 = None
    if utf8 is not None and not _CONTROL.search(utf8):
        # A GB18030 character can pass for one of UTF-8's two-byte ones, but seldom for a longer one.
        return "utf-8" if settled or utf8.endswith(_ENDS) or max(utf8, default="") >= "\u0800" else None
    rivals = [*(["gb18030"] if utf8 is None else []), *(["utf-16-le", "utf-16-be"] if at_start else [])]
    readings = {name: _reading(data, name, final) or "" for name in rivals}
    scores = {name: _familiarity(text, name) for name, text in readings.items()}
    best = max(scores, key=scores.__getitem__, default=None)
    if best and scores[best] >= _MIN_FAMILIARITY and not _has_rival(data, readings[best], final):
        return best if settled or readings[best].endswith(_ENDS) else None
    if utf8 is not None and "\0" not in utf8:  # stray control characters, as in text copied from a PDF
        return "utf-8" if settled or utf8.endswith(_ENDS) else None
    if not final and len(data) < _ENOUGH_FOR_LEGACY:
        return None
    if b"\0" in data:
        raise _binary()
    return _legacy_encoding(data if final else data[: max(data.rfind(b"\n"), data.rfind(b" ")) + 1] or data)


def _is_accident(utf8: str) -> bool:
    """Whether a few characters of UTF-8 are no word of any alphabet: 谢谢 in GB18030 is also "лл"."""
    if max(utf8) >= "\u0800" or re.search("[A-Za-z][^\0-\x7f]|[^\0-\x7f][A-Za-z]", utf8):
        return False
    words = re.findall("[^\0-\x7f]+", utf8)
    scripts = [{unicodedata.name(letter, "?").split()[0] for letter in word if letter > "\xff"} for word in words]
    is_odd = re.fullmatch(r"([\u0100-\u07ff])\1|.*[\u0180-\u02ff].*", "".join(words))
    return bool(words) and (bool(is_odd) or all(len(names) > 1 for names in scripts))


def _has_rival(data: bytes, reading: str, final: bool) -> bool:
    """Whether bytes that pass for Chinese are as likely to be in another encoding."""
    if b"\0" in data:
        return False
    if re.search("[\ue000-\uf8ff]|[ァ-ヶ]〖", reading) or re.fullmatch(rb"[A-Za-z][a-z]{3,}[\xe0-\xff][a-z]*", data):
        return True
    han, share = "".join(re.findall("[\u4e00-\u9fff]", reading)), _common_share(reading)
    if len(re.findall("[ぁ-ヶ]", reading)) * 4 > len(han):  # EUC-JP has its kana at the same codes, but not its kanji
        japanese = _reading(data, "euc_jp", final) or ""
        return bool(japanese) and (_common_share(japanese) > share or b"?" in han.encode("cp932", "replace"))
    if not han or re.search("[，。：！？（、]", reading):
        return False
    if not re.search("[^\0-\x7f][ \\d]*[^\0-\x7f]", reading):  # each may be an accented letter and the one after it
        return share < 1 and bool(re.search("[a-z]|[A-Z][^\0-\x7f][A-Z]", reading))
    is_korean = len(han) > 3 and re.fullmatch("[\0-\x7f가-힣]+", _reading(data, "euc_kr", final) or "")
    is_spaced = re.search("[\u4e00-\u9fff] [\u4e00-\u9fff]", reading)
    return share < (0.5 if is_korean else 0.4 if is_spaced else 0.1 if len(han) > 7 else 0)


def _common_share(text: str) -> float:
    """Of the Han characters, those among the most used: over half in real text, and one in six by accident."""
    from charset_normalizer.constant import COMMON_CJK_CHARACTERS

    han = re.findall("[\u4e00-\u9fff]", text)
    return sum(character in COMMON_CJK_CHARACTERS for character in han) / max(len(han), 1)


def _legacy_encoding(data: bytes) -> str:
    """charset-normalizer's choice, if it is clear."""
    from charset_normalizer import from_bytes

    matches = [
        match
        for match in from_bytes(data, cp_isolation=_DOUBLE_BYTE + _SINGLE_BYTE)
        if match.encoding in _SINGLE_BYTE or _familiarity(str(match), "gb18030") >= _MIN_FAMILIARITY
    ]
    western = _reading(data, "cp1252", final=True) or ""
    if _is_western(western) and any(str(match) == western for match in matches):
        return "cp1252"
    for match in matches:
        if re.search(_TELLING.get(match.encoding, "(?!)"), str(match)) and match.chaos < 0.1:
            return match.encoding
    if matches and sum(byte > 127 for byte in data) >= 64:
        best, *others = matches
        is_ahead = all(other.chaos > best.chaos + 0.05 or other.coherence < best.coherence - 0.15 for other in others)
        if is_ahead and (best.coherence >= 0.3 or best.encoding in _DOUBLE_BYTE):
            return best.encoding
    guesses = f" It may be {' or '.join(match.encoding for match in matches[:3])}." if matches else ""
    raise InputError(f"The text is not in UTF-8, UTF-16 or GB18030, and its encoding is unclear.{guesses} {_REMEDY}")


def _is_western(text: str) -> bool:
    """The Latin code pages tie, but a wrong one gives letters that no one language has, or signs inside words."""
    letters = set(re.findall(r"[^\W\0-\x7f]", text.lower())) - set("½¼¾²")
    is_garbled = re.search(r"[A-Za-z](?:[^\w\0-\x7f’–—…\xa0\xad][A-Za-z]|[±¶¹³¼¾¿]|õ(?!e))|[À-ÿ]{3}|[a-z][À-Þ]", text)
    return not is_garbled and any(letters <= set(alphabet) for alphabet in _WESTERN_ALPHABETS)


def _may_begin_utf16(data: bytes) -> bool:
    """Whether these few ASCII bytes could as well be Chinese: "`O}Y" is 你好."""
    if len(data) >= _ENOUGH_BYTES or data.decode().endswith(_ENDS):
        return False
    readings = (_reading(data, name, final=False) or "" for name in ("utf-16-le", "utf-16-be"))
    return any(all(map(_is_familiar, text)) for text in readings)


def _reading(data: bytes, encoding: str, final: bool) -> str | None:
    try:
        return codecs.getincrementaldecoder(encoding)().decode(data, final)
    except UnicodeDecodeError:
        return None


def _familiarity(text: str, encoding: str) -> float:
    """The share of everyday characters. Bytes often decode in a wrong encoding too, but then to rare ones."""
    if encoding == "gb18030":  # its ASCII part is every legacy encoding's, and proves nothing
        text = "" if "\0" in text else re.sub(r"[\t-\r -~]+", "", text)
    counts = Counter(text)
    return sum(count for character, count in counts.items() if _is_familiar(character)) / max(len(text), 1)


def _is_familiar(character: str) -> bool:
    code = ord(character)
    if 0x4E00 <= code <= 0x9FFF:
        leads = ((character.encode(name, "ignore")[:1], span) for name, span in _EVERYDAY.items())
        return any(lead and low <= lead[0] <= high for lead, (low, high) in leads)
    if 0xAC00 <= code <= 0xD7A3:
        return len(character.encode("euc_kr")) == 2  # rare syllables are spelled out in eight bytes
    if unicodedata.category(character).startswith("C"):
        return character in "\t\n\r\f\u200b\u200d"
    alphabets, punctuation_and_kana = code < 0x1000 or 0x1E00 <= code <= 0x1EFF, 0x3000 <= code <= 0x30FF
    symbols = 0x2010 <= code <= 0x27BF or 0xFF01 <= code <= 0xFF5E or 0x1F000 <= code <= 0x1FAFF
    return alphabets or punctuation_and_kana or symbols


def _binary() -> InputError:
    return InputError(f"The input is binary, not text: it holds zero bytes. {_REMEDY}")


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
    if unknown := {key for record in records.values() for key in record} - {*_FIELDS}:
        message = f"{path}: ignoring {', '.join(sorted(unknown))}. A row may have: {', '.join(_FIELDS)}."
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
    fields = {key: _value(key, value) for key in _FIELDS if (value := record.get(key)) is not None}
    if "text" not in fields:
        raise InputError("The row has no text.")
    name = fields.pop("name", f"{line:05}").removesuffix(f".{format}")
    if not _PLAIN_NAME.fullmatch(name) or len(name.encode()) > _MAX_NAME_BYTES:
        raise InputError(f"The name {name!r} is not a plain file name of up to {_MAX_NAME_BYTES} bytes.")
    return Row(line, name, fields.pop("text"), fields.pop("voice", None), fields.pop("transcript", None), fields)


def _value(key: str, value: Any) -> Any:
    try:
        if isinstance(value, str | int | float) and not isinstance(value, bool):
            return str(value) if key in _TEXT_FIELDS else int(str(value)) if key == "seed" else float(value)
    except (ValueError, OverflowError):
        pass
    kind = "text" if key in _TEXT_FIELDS else "a whole number" if key == "seed" else "a number"
    raise InputError(f"{key} must be {kind}, not {value!r:.40}.")
