"""Long work: a reader makes a script of a file, a narrator speaks it, and a writer makes one file or a folder."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from cosyvoice.errors import InputError
from cosyvoice.longform.cache import TakeCache
from cosyvoice.longform.documents import read_docx, read_epub, read_html, read_markdown, read_prose
from cosyvoice.longform.narrator import Narrator
from cosyvoice.longform.script import PLAIN, Item, Script, read_json, read_lines, read_table, read_text
from cosyvoice.longform.subtitles import read_cues
from cosyvoice.longform.writers import write_file, write_folder

__all__ = ["Item", "Narrator", "Script", "TakeCache", "read_script", "write_file", "write_folder"]

_SUBTITLES = (".srt", ".vtt", ".ass", ".ssa")
_BOOKS = {".epub": read_epub, ".docx": read_docx}
_PAGES = dict.fromkeys((".md", ".markdown"), read_markdown) | dict.fromkeys((".html", ".htm", ".xhtml"), read_html)
_ROWS = dict.fromkeys((".csv", ".tsv"), read_table) | dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json)
_SOURCE = re.compile(
    r'\s*(?:\{\\rtf|%PDF-|\[Script Info\]|WEBVTT|<\?xml|\[?\s*\{\s*"|(?:\d+\s+)?\d+:\d\d:\d\d[.,]\d+(?: ?-->|,\d))'
)


def read_script(
    path: str | os.PathLike[str], encoding: str | None = None, *, by_line: bool = False, speakers: Iterable[str] = ()
) -> Script:
    """Read a file as its suffix says, or raise `InputError` with its name and the line at fault.

    Args:
        path: Plain text, Markdown, HTML, EPUB, DOCX, SRT, VTT, ASS, CSV, TSV, JSON or JSON Lines.
        encoding: By default it is told from the bytes.
        by_line: Take each line of plain text for an item.
        speakers: Names that are labels in subtitles, though they are not in capitals.
    """
    path = Path(os.path.expanduser(path))
    if (suffix := path.suffix.lower()) not in (known := [*PLAIN, *_PAGES, *_BOOKS, *_SUBTITLES, *_ROWS]):
        raise InputError(f"{path} is of no kind that can be read. Convert it to one of {' '.join(known).strip()}.")
    if suffix in _BOOKS:
        return _BOOKS[suffix](path)
    text = read_text(path, encoding)
    if suffix in _PAGES:
        return _PAGES[suffix](text, path)
    if suffix in _SUBTITLES:
        return Script(read_cues(text, path, {name.casefold() for name in speakers}))
    if suffix in _ROWS:
        items = list(_ROWS[suffix](text, path))
        for index in range(len(items) - 1, 0, -1):  # a column may name the chapter in each of its rows
            if items[index].chapter and items[index].chapter == items[index - 1].chapter:
                items[index] = replace(items[index], chapter=None)
        return Script(items)
    if _SOURCE.match(text):
        raise InputError(f"{path} is not plain text. Give it the suffix of its format, or convert it.")
    return Script(list(read_lines(text, path))) if by_line else read_prose(text, path)
