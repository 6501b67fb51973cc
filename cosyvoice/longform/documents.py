"""Prose as a script with chapters: plain text, Markdown, HTML, EPUB and DOCX."""

import html
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from html.parser import HTMLParser
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from markdown_it import MarkdownIt
from markdown_it.common.html_blocks import block_names

from cosyvoice.errors import CosyVoiceError, InputError
from cosyvoice.longform.script import MAX_BYTES, Item, Script, decode

_CHAPTER = re.compile(
    r"(?:\A\s*|(?<=\n\n)|(?<=\f)|^(?=[ \u3000]*第))[ \u3000]*(?P<title>(?:(?:Chapter|CHAPTER|Part|PART|Book|BOOK) "
    r"(?:\d+|[IVXLC]+|[A-Z][A-Za-z-]+)(?:[.:] ?| [-–—A-Z]|$)"
    r"|第[\d〇零一二三四五六七八九十百千两]+[章回卷](?!\w)).{0,80})$",
    re.MULTILINE,
)
_PAGE_NUMBER = re.compile(
    r"\[(?:Pg|Page) [\divxlc]+\]|^ *(?:Page \d+(?: of \d+)?|[-–—] ?\d+ ?[-–—]) *$|^ *\d+(?=\s*\f)|(?<=\f) *\d+ *$"
    r"|(?<=[a-z,]\n\n) *\d+ *(?=\n\n[a-z])",
    re.MULTILINE,
)
_NOT_PROSE = re.compile(
    r"\A\s*(?:---|\+\+\+)\s*[\w-]+ ?[:=].*?\n(?:---|\.\.\.|\+\+\+)[ \t]*$|^<(think\w*|reasoning)>.*?</\1>",
    re.DOTALL | re.MULTILINE,
)
_UNSPOKEN = {"title", "style", "script", "template", "svg", "noscript", "nav", "rt", "rp", "annotation"}
_UNSPOKEN_KINDS = re.compile(
    r"\b(?:pagebreak|page-?num(?:ber)?|pageno|lnum|line-?num|noteref|backlink|fnanchor|footnote-(?:ref|back))\b"
)
_FOR_THE_FRONTEND = {"break", "laughter", "strong", "sub", "sup"}
_BLOCKS = {*block_names, "pre"} - {"td", "th"}
# HTML lets these go without an end tag, where one of the others begins.
_ENDED_BY = {"p": _BLOCKS, "li": {"li"}, "tr": {"tr"}} | {
    tag: kin for kin in ({"rb", "rt", "rp"}, {"dt", "dd"}, {"td", "th"}) for tag in kin
}
_LISTS = {"ul", "ol", "dl", "table"}  # whose items end only each other
# "\1" and "\2" enclose a link within the book. A number after a word and a space belongs to the sentence.
_NOTE_MARK = re.compile(
    r"<sup>\s*\1[^\2]{0,8}\2\s*</sup>|\1(?:<sup>[^\2]{0,8}</sup>|\[\w{1,4}\]|[*†‡§↑↩︎]+)\2|(?<=[^\s\d(])\1\d{1,3}\2"
    r"|(?:(?<=[^\W\d]{4})|(?<=[.,;:!?”’。，]))<sup>[\d,*†‡]+</sup>|[\1\2]".replace(r"\1", "\1").replace(r"\2", "\2")
)


def read_prose(text: str, path: Path) -> Script:
    """An item for each chapter, since the text frontend finds the paragraphs."""
    text = _PAGE_NUMBER.sub("", "\n".join(line.rstrip(" \t\xa0\u3000") for line in text.split("\n")))
    # A sentence may go on over the page.
    text = re.sub(r"(?<=[a-z,])\s{0,20}(?:\f|\n{4})\s{0,20}(?=[a-z])", " ", text)
    marks = [(0, None), *((found.start("title"), found["title"].strip()) for found in _CHAPTER.finditer(text))]
    items, line = [], 1
    for (start, title), (end, _) in pairwise([*marks, (len(text), None)]):
        items.append(Item(text[start:end], line, path, chapter=title))
        line += text.count("\n", start, end)
    return Script([item for item in items if str(item.text).strip()])


def read_markdown(text: str, path: Path) -> Script:
    """Marks within a block are left to the text frontend, which knows the model's tags and formulas too."""
    matter = found[0] if (found := _NOT_PROSE.match(text)) else ""
    text, blocks = _NOT_PROSE.sub(lambda found: "\n" * found[0].count("\n"), text), _Blocks(path)
    number = ""
    for token in MarkdownIt().disable("inline").parse(text):
        line = token.map[0] + 1 if token.map else 0
        if token.type == "heading_open":
            blocks.level = int(token.tag[1])
        elif token.type == "list_item_open":
            number = token.info and f"{token.info}. "
        elif token.type == "html_block":
            blocks.read(token.content, line)
        elif token.type in ("inline", "fence", "code_block"):
            unwrapped = re.sub(r"(?<!\|)\\?\n(?!\|)", " ", token.content)  # but for a table's rows
            blocks.add(number + unwrapped if token.type == "inline" else f"```\n{token.content}```", line)
            number = ""
    return blocks.script(*(_first(rf"(?m)^{key} ?[:=] *[\"']?(.+?)[\"']?\s*$", matter) for key in ("title", "author")))


def read_html(text: str, path: Path) -> Script:
    return _Blocks(path).read(text, 1).script(_first(r"(?is)<title>(.*?)</title>", text), None)


def read_epub(path: Path) -> Script:
    with _reading(path):
        import epubx

        with epubx.open_book(path) as book:
            if (book.unsupported or "").startswith("drm"):
                raise InputError(f"{path} is protected by DRM, and cannot be read.")
            blocks, titles = _Blocks(path), dict[str, dict[str | None, str]]()
            for entry in _flattened(book.toc):
                if entry.href and not entry.href.endswith(entry.label):  # a book without contents lists its files
                    titles.setdefault(entry.href, {})[entry.anchor and unquote(entry.anchor)] = entry.label
            for part in book.chapters:
                if "html" in (part.media_type or "html"):
                    blocks.read(decode(book.member(part.href), path / part.href), None, titles.get(part.href, {}))
            authors = ", ".join(one.name for one in book.metadata.creators if one.role == "aut")
            return blocks.script(book.metadata.title, authors or None)


def read_docx(path: Path) -> Script:
    with _reading(path) as archive, path.open("rb") as file:
        import mammoth

        page = mammoth.convert_to_html(file, style_map=_WORD_STYLES, convert_image=lambda *_: []).value
        has_facts = "docProps/core.xml" in archive.namelist()
        facts = ElementTree.fromstring(archive.read("docProps/core.xml") if has_facts else "<none/>")
        return _Blocks(path).read(page, None).script(facts.findtext("{*}title"), facts.findtext("{*}creator"))


# The table of contents is left out, with its page numbers. Bold type is not the model's <strong>.
_WORD_STYLES = "p[style-name^='toc '] => !\nb => span\nr[style-name='Strong'] => span"


@contextmanager
def _reading(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(one.file_size for one in archive.infolist() if re.search("(ml|htm)$", one.filename)) > 4 * MAX_BYTES:
                raise InputError(f"{path} holds over {4 * MAX_BYTES // 10**6} MB of markup. Split it.")
            yield archive
    except ImportError as error:
        raise CosyVoiceError(f"{path} needs {error.name}. Install its extra: pip install '.[books]'") from None
    except CosyVoiceError:
        raise
    except Exception as error:  # each library fails in ways of its own
        raise InputError(f"{path} cannot be read as {path.suffix[1:].upper()}: {error}.") from error


def _flattened(entries: Any) -> list[Any]:
    return [one for entry in entries for one in (entry, *_flattened(entry.children))]


def _first(pattern: str, text: str) -> str | None:
    return " ".join(html.unescape(found[1]).split()) if (found := re.search(pattern, text)) else None


class _Blocks(HTMLParser):
    """Gathers a document's paragraphs, and which of them are headings."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.level = 0  # of the heading under way
        self._path, self._items, self._levels = path, list[Item](), list[int]()
        self._text, self._line, self._title = "", 0, ""
        self._hidden: list[str] = []  # the element that is not spoken, and those that are open within it

    def read(self, page: str, line: int | None, titles: Mapping[str | None, str] = {}) -> "_Blocks":
        """`titles` are those of the chapters that begin at an element's id, or else at the top."""
        at_top = next((title for anchor, title in titles.items() if not anchor or anchor not in page), self._title)
        self._first_line, self._titles, self._title = line, titles, titles.get(None, at_top)
        self._hidden, self._in_link, self._in_pre, self._in_page_number = [], False, False, False
        self.reset()
        self.feed(page)
        self.close()
        self._end_block()
        return self

    def add(self, text: str, line: int) -> None:
        self._items.append(Item(text, line, self._path, chapter=self._title or None))
        self._levels.append(self.level)
        self.level, self._title = 0, ""

    def script(self, title: str | None, author: str | None) -> Script:
        """Unless it has contents, chapters begin at the highest heading that recurs, and at those above it."""
        counts = Counter(filter(None, self._levels))
        deepest = min((level for level in counts if counts[level] > 1), default=max(counts, default=0))
        if not any(item.chapter for item in self._items):
            for index, (item, level) in enumerate(zip(self._items, self._levels, strict=True)):
                if 0 < level <= deepest:
                    heading = re.sub(r"<[^<>]*>|[*`]|\]\([^()]*\)|\[(?=[^\]]*\]\()", "", str(item.text))
                    self._items[index] = replace(item, chapter=html.unescape(heading).strip())
        return Script(self._items, title or None, author or None)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = dict(attrs)
        kinds = " ".join(given.get(name) or "" for name in ("epub:type", "role", "class"))
        if self._hidden and tag in _ENDED_BY.get(self._hidden[0], ()) and _LISTS.isdisjoint(self._hidden):
            self._hidden = []
        if tag in _BLOCKS and not self._hidden:
            self._end_block()
            self.level, self._in_pre = int(tag[1]) if re.fullmatch(r"h\d", tag) else self.level, tag == "pre"
            self._in_page_number = bool(re.search(r"\bpage-?n(?:um|o\b)", kinds))
        if title := self._titles.get(given.get("id") or given.get("name") or ""):
            self._title = title
        if self._hidden:
            self._hidden.append(tag)
            return
        # A page break may be a whole block that begins a page, and an empty element has no end.
        is_marked = _UNSPOKEN_KINDS.search(
            kinds if tag not in _BLOCKS else kinds.replace(given.get("class") or "\0", "")
        )
        if tag in _UNSPOKEN or ((is_marked or "hidden" in given) and tag not in ("br", "hr", "img", "input")):
            self._hidden = [tag]
        elif tag in _FOR_THE_FRONTEND:
            self._append(self.get_starttag_text() or "" if tag in ("break", "sub") else f"<{tag}>")
        elif tag == "a" and "#" in (given.get("href") or ""):
            self._text, self._in_link = self._text + "\1", True
        elif tag in ("br", "td", "th"):
            self._text += ", " if tag != "br" and re.search(r"[\w)]\W?\s*$(?<![.,;:!?])", self._text[-20:]) else " "

    def handle_endtag(self, tag: str) -> None:
        while self._hidden:  # the end of an element around it ends it too, or all the rest would be lost
            if self._hidden.pop() == tag:
                return
        if tag in _BLOCKS:
            self._end_block()
        elif tag in _FOR_THE_FRONTEND - {"break"}:
            self._text += f"</{tag}>"
        elif tag == "a" and self._in_link:
            self._text, self._in_link = self._text + "\2", False

    def handle_data(self, data: str) -> None:
        if not self._hidden:  # escaped again for the text frontend, but for the model's own <|tags|>
            self._append(re.sub(r"<(?!\|)", "&lt;", data.replace("&", "&amp;")))

    def _append(self, text: str) -> None:
        if text.strip() and not self._line:
            self._line = self.getpos()[0] + text.count("\n", 0, len(text) - len(text.lstrip()))
        self._text += text

    def _end_block(self) -> None:
        text = _NOTE_MARK.sub("", self._text if self._in_pre else " ".join(self._text.split()))
        if (text := _PAGE_NUMBER.sub("", text).strip()) and not (self._in_page_number and text.isdecimal()):
            self.add(text, self._first_line + self._line - 1 if self._first_line else len(self._items) + 1)
        self._text, self._line, self._in_pre, self._in_page_number = "", 0, False, False
