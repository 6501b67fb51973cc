"""Tags and other markup. The model's own go through whole; Markdown, HTML, SSML, LaTeX and subtitles give their words.

A parser of whole documents cannot stream. So this finds how far a construct could reach, waits for that much, and asks
markdown-it or html.parser what it is. What is not markup passes at once, and where the pieces were cut changes nothing.
"""

import html
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from html.entities import html5
from html.parser import HTMLParser
from itertools import islice

from markdown_it import MarkdownIt
from markdown_it.common.html_blocks import block_names
from markdown_it.rules_block.table import escapedSplit
from markdown_it.rules_inline.state_inline import Scanned, StateInline

from cosyvoice.errors import CosyVoiceWarning
from cosyvoice.text.characters import CJK, FACTOR, Tidier
from cosyvoice.text.rules import SIGNS

# In id order: the tokenizer numbers them as they stand here.
_CONTROL_TAGS = """
    <|endofprompt|> [breath] <strong> </strong> [noise] [laughter] [cough] [clucking] [accent] [quick_breath]
    <laughter> </laughter> [hissing] [sigh] [vocalized-noise] [lipsmack] [mn]
"""
CONTROL_TAGS = tuple(_CONTROL_TAGS.split())


class Tags:
    """A model's tags, and their stand-ins."""

    def __init__(self, tags: Iterable[str]) -> None:
        names = list(dict.fromkeys(unicodedata.normalize("NFC", tag) for tag in tags if tag))
        self._stand_ins: dict[str, str] = {}
        for index, tag in enumerate(names):
            kind = 0 if tag[0] == "[" else 1 if f"</{tag[1:]}" in names else 2 if tag.startswith("</") else 3
            self._stand_ins[tag] = chr(0xF0000 + 0x4000 * kind + index)
        self._tags = {ord(stand_in): tag for tag, stand_in in self._stand_ins.items()}
        with_combining_mark = r"\[\w{1,8}[\u0300-\u036f]{1,2}\w{0,8}\]"
        self._pattern = re.compile("|".join([*map(re.escape, sorted(names, key=len)[::-1]), with_combining_mark]))
        decomposed = [unicodedata.normalize("NFD", tag) for tag in names]
        self._beginnings = {tag[:end] for tag in decomposed for end in range(1, len(tag))}
        self._longest = max(map(len, decomposed), default=0)

    def hide(self, text: str) -> str:
        return self._pattern.sub(lambda tag: self._stand_ins.get(unicodedata.normalize("NFC", tag[0]), tag[0]), text)

    def restore(self, text: str) -> str:
        return text.translate(self._tags)

    def undecided_from(self, text: str) -> int:
        """Where a tag may begin that more text could complete."""
        starts = range(max(len(text) - self._longest, 0), len(text))
        return next((i for i in starts if unicodedata.normalize("NFD", text[i:]) in self._beginnings), len(text))


Attributes = dict[str, str | None]

_REACH = 2000  # how far ahead the end of a construct is looked for
_BREAK = "\n\n"
_SEAM = "\0"  # where a closing mark was taken out of text that is still to be read
_MARKDOWN = MarkdownIt().enable("strikethrough")
_MARKDOWN.validateLink = lambda url: True  # type: ignore[method-assign]  # no link is followed

_REASONING = ("think", "thinking", "reasoning")
_UNSPOKEN = {*_REASONING, "style", "script", "title", "template", "svg", "noscript", "rt", "rp"}
_BLOCKS = {*block_names, "br", "pre", "speak"}
_INLINE = re.compile(
    "[abisuq]|em|strong|span|su[bp]|code|img|mark|small|big|del|ins|font|abbr|cite|kbd|samp|var|tt|time|label|button|wbr"
    "|ruby|strike|meta|input|audio|video|picture|break|prosody|emphasis|voice|phoneme|say-as|lang"
)
_LINE_MARKS = r"(?:\d+ ?\n)?[-=*_+~`#>|:•·▪◦‣– \d.,)、\[\]xX]*"
_CUE = r"(?:\d+ ?\n)?[\d:]+[.,]\d+ ?--> ?[\d:]+[.,]\d+"
_CONTAINERS = re.compile(r"(?:(#{1,6} |#{2,6})|>(?![=\d]) ?|([-*+–] (?:\[[ xX]\] )?|[•·▪◦‣] ?|\[[ xX]\] ))*")
_CITATION = re.compile(
    r"\^\w{1,20}|.*†.*|(?:[a-z]+ ){1,2}needed|edit|(?:note|nb|cite:|citation:|注) ?[\d, ]+"
    r"|(?P<numbers>[1-9]\d{0,2}(?P<more>(?: ?[-–,，] ?[1-9]\d{0,2})+)?)"
)
# After these, numbers in brackets are an index, a list or a key.
_INDEXED = r"(?:(?<![\w'’])[a-z]\d?|_\w+|\]|(?:[^ -~] |[，。])[A-Z]|\b(?:arr|array|list|nums|args|argv|items|dp|fd))\Z"
_IN_CODE = r"(?:\b[a-z]+[A-Z]\w*|(?:[^ -~] ?|=.*|\w\(.*|\S[.,])\b[a-z]\w*)\Z"  # any name, after a sign of code
_LISTED = (
    r"(?i:[=+*×∈(]|\b(?:press|option|returns?|array|list|\w*set|vector|interval|range|for example,?|e\.g\.,?|like)"
    r"|数组|列表|区间|按|[例比譬]如[，,:：]?|返回|给定) ?\Z|(?:\A|\n) ?\Z"
)
# After the first of these, or before the second, a number in brackets is part of the sentence.
_NAMED_BEFORE = (
    r"(?i:\b(?:pick|choose|chose|select|click|tap|hit|type|enter|dial|reply|answer|say|take|try|use|see|want|prefer|get"
    r"|n?or|and|either|the|is|are|was|be|of|to|in|on|at|by|as|for|from|with|than|between|step|item|choice|question"
    r"|number|button|key|line|page|reference)s? "
    r"|(?:选[择项]?|回复|输入|点击|[或和与第是]|(?<![认行])为|(?<!存)在|[参详]见|或者|对于|文献|步骤|答案)[:：]? ?)\Z"
)
_NAMED_AFTER = r" ?(?:n?or\b|[或号项键]|[をか]|[和与] ?\[)"
_SUM_AS_INDEX = re.compile(r"(?<=[A-Za-z])\[(\w+ ?[-+] ?\w+)\]")  # it gets round brackets, which are kept
_SHORT_NAME = r"(?:sin|cos|tan|exp|max|min|n?logn?|(?!or|to)[A-Za-z]{1,2})(?![A-Za-z])"
# After a command, all is formula up to the next dollar sign.
_FORMULA_SIGN = r"\\[^$\n]*|\.(?!\s)|[-\d +*/=<>^_(){}\[\]|,'%×÷!≈≠≤≥√∞α-ω∈]"
# A price is followed by words, so a formula that starts with a digit has only short names, or a unit and a command.
_NAMED_FORMULA = rf"(?= ?[a-zA-Z(])(?:{_FORMULA_SIGN}|{_SHORT_NAME}|[a-zA-Z]++(?! [a-z]))*+"
_FORMULA = rf"\$(?:{_NAMED_FORMULA}|(?:{_FORMULA_SIGN}|{_SHORT_NAME})*+(?:[{CJK}]{{1,4}}+ ?+(?!\$)(?:\\[^$\n]*)?)?)"
# These are LaTeX even outside delimiters, where any other backslash may belong to a path.
_COMMAND = r"\\(?:[dt]?frac|sqrt|text(?:bf|it|rm)?|math[a-z]{2,3}|boxed|sum|lim|alpha|beta|theta|sigma|lambda|[Dd]elta)"
_POWER = r"<sup>[-+/\w(,)]{0,16}<?/?s?u?p?>?"
_LATEX_NAMES = "cdot neq infty sqrt rightarrow to Rightarrow Leftrightarrow circ ldots dots cdots triangle neg land lor"
_LATEX_LAYOUT = "left right quad qquad space enspace thinspace displaystyle limits hline lbrace rbrace"
_SIGNS = {*SIGNS, *"×÷±≤≥≠≈π<>⌊⌋⌈⌉∅"}  # HTML names most of them as LaTeX does
_LATEX_SIGNS = {name[:-1]: sign for name, sign in html5.items() if name[-1] == ";" and sign in _SIGNS}
_LATEX_SIGNS |= dict(zip(_LATEX_NAMES.split(), "×≠∞√→→⇒⟺°………⊿¬∧∨", strict=True))
_LATEX_SIGNS |= dict.fromkeys([*" ,;", *_LATEX_LAYOUT.split()], " ") | {"exists": "∃", "bmod": " mod ", "pmod": " mod "}
# Each @ is an argument, with or without braces.
_LATEX_FORMS = {
    r"(\\sum|\\prod|\\int)(?:\\limits)?_@\^@": r" \1 ⟬ \2 ⟶ \3 ⟭ ",
    r"\\sqrt\[(\w+)\]@": r"(\2)^{1/\1}",
    r"\\[dt]?binom@@": r" C(\1,\2)",
    r"(\\[dt]?frac) ?(\w)(\w)": r"\1{\2}{\3}",
    r"\\(bar|hat)\b@": r" \2 \1 ",
    r"\\not ?(?:=|\\equiv)": "≠",
    r"\\not ?\\in\b": "∉",
}


class Undecided(Exception):
    """The text that would settle the matter has not arrived."""


class _Spoken(StateInline):
    """CommonMark, except that `2*3*4` is a product and `**注意：**这` is bold."""

    def scanDelims(self, start: int, canSplitWord: bool) -> Scanned:
        size = len(self.src[start:]) - len(self.src[start:].lstrip(self.src[start]))
        before, after = self.src[start - 1], self.src[start + size : start + size + 1] or " "
        joins = bool(re.fullmatch(r"[A-Za-z\d)][A-Za-z\d(]|%[\d(]", before + after))
        splits_word = size > 1 and canSplitWord
        can_open = not after.isspace() and (not joins or (splits_word and (before + after).isalpha()))
        can_open = can_open and not re.fullmatch(r"[A-Za-z\d][.,;:!?)]", before + after)
        return Scanned(can_open, not before.isspace() and (not joins or splits_word), size)


class _Element(HTMLParser):
    def __init__(self, tag: str) -> None:
        super().__init__()
        self.name = ""
        self.attributes: Attributes = {}
        self.feed(tag.replace("</", "<", 1))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.name, self.attributes = tag, dict(attrs)


class MarkupParser:
    """Gives plain text, with stand-ins for tags and a blank line around a block, and each `<break>`'s attributes."""

    def __init__(self, tags: Tags, literals: tuple[str, ...] = ()) -> None:
        self.language: str | None = None  # as the last `<|en|>` or the like has set it
        self._tags, self._literals, self._tidier = tags, literals, Tidier()
        self._held = self._text = self._before = ""
        self._is_final, self._starts_line = False, True
        self._pause: Attributes | None = None  # that was just read
        self._block = self._fence = self._subtitles = self._seam = self._hidden_until = ""
        self._hidden_text: list[str] = []
        self._missing: set[str] = set()  # closing marks that the rest of the text is known to lack

    def feed(self, piece: str, final: bool = False) -> Iterator[str | Attributes]:
        text = self._held + self._tidier.feed(piece)
        certain = len(text) if final else self._tags.undecided_from(text)
        self._text += self._tags.hide(text[:certain])
        self._held, self._is_final = text[certain:], final
        while self._text:
            try:
                plain = self._hidden() if self._hidden_until else self._line() if self._starts_line else self._inline()
            except Undecided:
                return
            if (pause := self._pause) is not None:
                self._pause = None
                yield pause
            if plain := self._mend_seam(plain):
                self._before = (self._before + plain)[-40:]
                yield plain

    @property
    def undecided(self) -> str:
        """What is held back and could be spoken as it stands; nothing inside a tag, a link or what is hidden."""
        is_open = self._hidden_until or re.search(r"<|\[[^\]]*(?:\]\([^)]*|\])?\Z", self._text + self._held)
        return "" if is_open else self._text

    def take_unclosed(self) -> str:
        """At the text's end, what was hidden by markup that never closed. It is to be fed again, and then is spoken."""
        text, closing = "".join(self._hidden_text), self._hidden_until
        self._hidden_text, self._hidden_until = [], ""
        self._missing.add(closing)
        if text and closing.strip("</>") in (*_REASONING, "", "[)]"):  # reasoning or a picture that was cut short
            message = f"The text's end is not spoken: it lies in markup that lacks its {closing}."
            warnings.warn(message, CosyVoiceWarning, stacklevel=2)
            return ""
        return text and " " + self._tags.restore(text)

    def _scan(self, pattern: str) -> str:
        """What `pattern` matches, once the next character is in. It must match any beginning of its construct."""
        found = re.match(pattern, self._text[:_REACH])
        if (end := found.end() if found else 0) == len(self._text) and not self._is_final:
            raise Undecided
        return self._text[:end]

    def _take(self, size: int) -> str:
        taken, self._text = self._text[:size], self._text[size:]
        return taken

    def _drop(self, size: int, keep: str = "", parts_words: bool = False) -> str:
        """Take markup out, and put back what it encloses, which may hold more."""
        self._text = (keep + _SEAM if keep else "") + self._text[size:]
        self._seam = "words" if parts_words else self._seam or "numbers"
        return ""

    def _mend_seam(self, plain: str) -> str:
        """What stood on either side of markup does not become one number, nor, around a citation, one word."""
        if not (plain and self._seam):
            return plain
        sides = f"{self._before[-2:]}{_SEAM}{plain[0]}"
        parts_words = self._seam == "words" and re.search(rf"(?:[^\W{CJK}]|[.,;:!?)])\0[^\W{CJK}]", sides)
        self._seam = "numbers" if plain in ".,:" and self._before[-1:].isdigit() else ""
        return " " + plain if parts_words or re.search(r"\d[.,:]?\0\d", sides) else plain

    def _hidden(self) -> str:
        if found := re.search("" if self._hidden_until in self._missing else self._hidden_until, self._text, re.I):
            self._hidden_text, self._hidden_until, self._starts_line = [], "", self._before[-1:] in "\n"
            return self._drop(found.end(), parts_words=True)
        self._hidden_text.append(self._take(len(self._text) if self._is_final else -16))  # the closing may have begun
        raise Undecided

    def _line(self) -> str:
        """Read the marks at the start of a line."""
        marks = self._scan(_LINE_MARKS)
        is_whole = self._text[len(marks) : len(marks) + 1] in "\n"
        if self._text[0] == " " or (self._fence and marks.startswith(self._fence) and is_whole):
            self._fence = self._fence if self._text[0] == " " else ""
            return self._drop(1 if self._text[0] == " " else len(marks))
        if not self._fence and (size := self._unspoken_lines(marks, is_whole)):
            return self._drop(size) + _BREAK
        if not self._fence and marks.startswith("|"):
            row = self._scan(".*")
            if row.startswith("| ") or row.rstrip().endswith("|"):
                self._block, self._starts_line = "line", False
                return self._drop(len(row), ", ".join(filter(None, map(str.strip, escapedSplit(row))))) + _BREAK
        found = _CONTAINERS.match("" if self._fence else marks)
        assert found
        ends_item = self._block == "item" and not self._text[0].islower()
        if self._block != "item" and re.match(r"[-+*] \d", marks) and re.search(r"(?:\A|\n)[\d.,]+\n\Z", self._before):
            self._starts_line = False  # a sum set out in a column
            return ""
        is_item = found[2] or re.match(r"\d{1,3}(?:[.)] |、)", marks[found.end() :])
        in_cue = self._block == "cue" and self._text[0] != "\n"
        self._block = "cue" if in_cue else "line" if found[1] or self._fence else "item" if is_item else ""
        self._starts_line = bool(found[0]) and self._text[found.end() :][:1] == "|"
        self._take(found.end())
        return _BREAK if is_item or ends_item or self._block == "line" else ""

    def _unspoken_lines(self, marks: str, is_whole: bool) -> int:
        """The length of the front matter, rule, fence, cue time or link definition that starts here."""
        is_first_rule = not self._before and marks.strip() in ("---", "+++")
        if is_first_rule and re.match(r"[^:=]*\n.+[:=]", self._scan(r"... ?(?:\n[\w-]* ?[:=]?)?")):
            matter = self._scan(r"(?s).{3}(?:(?!\n(?:---|\+\+\+|\.\.\.)).)*(?:\n...)?")
            if matter.endswith(("\n---", "\n+++", "\n...")) and (matter[4].islower() or _BREAK not in matter):
                return len(matter)
        if not self._before and self._scan("W?E?B?V?T?T?") == "WEBVTT":
            self._subtitles = "vtt"
        if self._subtitles == "vtt" and self._block != "cue" and self._text[0] != "\n":
            # A header or a note is hidden whole, and a cue as far as its time.
            head = self._scan(r"(?:(?!.*-->).+\n?)*.*")
            self._block = "cue" if "-->" in head else ""
            return len(head) + (self._text[len(head) :][:1] == "\n")
        if re.match(_CUE, marks):
            self._subtitles = self._subtitles or "srt"
            return len(self._scan(_CUE + ".*"))
        if (fence := re.match("`{3,}|~{3,}", marks)) and "`" not in (line := self._scan(".*"))[fence.end() :]:
            self._fence = fence[0]
            return len(line)
        if marks.startswith("[") and self._scan(r"\[[^\]\n]{0,200}(?:\]:?)?").endswith("]:"):
            line = self._scan(".*")
            return len(line) if re.search(r"\]: ?\S*(?:[/#]|\.\w)", line) and not _MARKDOWN.parse(line) else 0
        return len(marks) if is_whole and re.fullmatch(r"[-=*_|:+ ]{3,}", marks) else 0

    def _inline(self) -> str:
        """Read plain text up to the next mark, or else that mark."""
        text, mark = self._text, self._text[0]
        if mark == "\n":
            self._starts_line = True
            return self._take(1) + "\n" * (self._block == "line")
        if plain := re.match(r"[^\n]+" if self._fence else r"[^\n\0*_~`\[【［!<&\\${#]+", text):
            return self._take(1 if self._seam else plain.end())
        if mark == _SEAM:
            return self._drop(1)
        for literal in self._literals:
            if text.startswith(literal):
                return self._take(len(literal))
            if literal.startswith(text) and not self._is_final:
                raise Undecided
        if mark in "*_~":
            return self._emphasis()
        if mark in "[【［" or (mark == "!" and not self._before[-1:].isalpha() and self._scan(r"!\[?") == "!["):
            return self._brackets()
        if mark == "`":
            ticks = self._scan("`+")
            code = self._scan(rf"{ticks}(?:[^`\n]|(?!{ticks}(?!`))`++)*+`*")
            if code == ticks or not code.endswith("`"):
                return self._drop(len(ticks))
            self._drop(len(code), _SEAM)
            return _SUM_AS_INDEX.sub(r"(\1)", code.strip("`").replace(_SEAM, ""))
        if mark == "&" and (entity := self._scan(r"&#?\w{0,32};?")).endswith(";"):
            self._take(len(entity))
            return Tidier().feed(f"<{html.unescape(entity)}>")[1:-1]
        if mark == "#" and self._block == "line" and self._before.endswith(" "):
            marks = self._scan("#+ ?\n?")
            return self._drop(len(marks) - 1) if marks.endswith("\n") else self._take(len(marks))
        if mark == "{" and self._subtitles and (style := self._scan(r"\{(?:\\[^}\n]*\}?)?")).endswith("}"):
            return self._drop(len(style))
        return self._angle_brackets() if mark == "<" else self._formula() if mark in "\\$" else self._take(1)

    def _emphasis(self) -> str:
        mark, before = re.escape(self._text[0]), self._before[-1:] or " "
        run = self._scan(mark + "+")
        after = self._text[len(run) :][:1]
        # Chinese puts no spaces around a product or the name of a key.
        is_sign = run == "*" and re.search(
            rf"(?:\d(?:\w\w?| )\0\d|(?:[\dπ]|=.*[{CJK}])\0\w|[{FACTOR}]\0[{CJK}\dπ]|\0[号號键鍵]|[\d）]\0[\d（])\Z",
            f"{self._before}\0{after}",
        )
        opens = _Spoken(before + run + after, _MARKDOWN, {}, []).scanDelims(1, run[0] == "*").can_open
        is_base = re.search(r"[\d)]\Z", self._before) and not re.search(r"(?m)(?:^|\()\d+\)\Z", self._before)
        if is_base and re.match(r"\*\*(?:-?[\d(]|[a-z]$)", self._scan(r"\*+(?:-?\(|-?\w{,2})")):
            return self._take(2)  # a power
        if opens and len(run) <= 3 and run != "~" and not is_sign:
            paragraph = self._text[:600].partition(_BREAK)[0]
            closers = list(islice(re.compile(rf"(?<=[^\s{mark}]){mark}+").finditer(paragraph, len(run)), 4))
            for closer in closers:
                self._scan(f"(?s).{{{closer.end()}}}")
                if size := _emphasis_size(before + self._text[: closer.end() + 1], closer.end() + 1):
                    return self._drop(closer.end(), self._text[size : closer.end() - size])
            if len(closers) < 4 and len(paragraph) == len(self._text) < 600 and not self._is_final:
                raise Undecided
        is_stray = run in ("**", "~~") and before.isalnum() + after.isalnum() < 2 and (before + after).strip()
        return self._drop(2) if is_stray else self._take(len(run))

    def _brackets(self) -> str:
        label = self._scan(r"!?[\[【［](?:\\\]|[^\[\]【】［］\n]|\n(?!\n)|\[[^\[\]\n]*+\]?){0,300}+[\]】］]?")
        inside, rest = label.lstrip("!")[1:-1], self._text[len(label) :]
        if label[-1] not in "]】］" or len(label) < 2:
            return self._take(1)
        if label[-1] == "]" and rest.startswith("("):
            link = self._scan(rf"(?s:.{{{len(label) + 1}}})(?:[^()\n]|\([^()\n]*+\)?)*+\)?")
            if len(link) == _REACH and " " not in link[len(label) :]:  # a picture held in the address
                self._hidden_until = "[)]"
                return self._drop(len(link)) + inside.replace(_SEAM, "")
            if _MARKDOWN.parseInline(link)[0].children[0].type in ("link_open", "image"):  # type: ignore[index]
                is_attached = re.search(r"(?:[a-z]|[.,。，] ?)\Z", self._before)
                is_citation = re.fullmatch(r"\[\d+\]|\^\d+\^?" + r"|\d\d?" * bool(is_attached), inside)
                return self._drop(len(link), "" if is_citation else inside, parts_words=bool(is_citation))
        if self._is_citation(inside, len(label)):
            return self._drop(len(label) + (inside[0] == "^" and rest[:1] == ":"), parts_words=True)
        if rest.startswith("[") and re.search(r"[^\W\d]{2}", inside) and not re.search(r"[\w\]]\Z", self._before, re.A):
            reference = self._scan(rf"(?s:.{{{len(label) + 1}}})[\w .-]{{0,40}}\]?")
            if reference.endswith("]"):
                return self._drop(len(reference), inside)
        is_sum = _SUM_AS_INDEX.fullmatch(self._before[-1:] + label, 1)
        return self._drop(len(label), f"({inside})") if is_sum else self._take(1)

    def _is_citation(self, inside: str, end: int) -> bool:
        found = _CITATION.fullmatch(inside)
        if not (found and found["numbers"]):
            return bool(found or (re.fullmatch("[a-d]", inside) and re.search(r"(?:[a-z]{5}|[.,])\Z", self._before)))
        after = self._text[end : len(self._scan(rf"(?s:.{{{end}}}) ?(?:[和与] ?|n?o?r?)")) + 1]
        is_named = re.match(_NAMED_AFTER, after) and not re.search(r"[!-~]\Z", self._before)
        if is_named or re.search(_NAMED_BEFORE, self._before):
            return False
        is_assigned = "=" in after and re.search(r"\b[a-z]\w*\Z", self._before)
        if is_assigned or re.search(f"{_INDEXED}|{_IN_CODE}", self._before, re.A) or re.search(_LISTED, self._before):
            return False
        numbers = [int(number) for number in re.findall(r"\d+", inside)]
        is_value = re.search(r"(?:[:：\[]|\],|\b(?:gives|sort)) ?\Z", self._before, re.I)
        return not found["more"] or (numbers == sorted(set(numbers)) and not is_value)

    def _angle_brackets(self) -> str:
        if re.fullmatch(r"<\|\w+\|>", tag := self._scan(r"<(?:\|\w{0,32}\|?>?)?")):
            if re.fullmatch("[a-z]{2}|yue", tag[2:-2]):
                self.language = tag[2:-2]
            return self._drop(len(tag), parts_words=True)
        if self._scan("<(?:!-?-?)?") == "<!--":
            return self._hide("<!--", "-->")
        link = self._scan(r"<[^\s<>]*>?")
        if re.match(r"<(?:\w+://|mailto:|[\w.+-]+@).*>", link):
            return self._drop(len(link), link[1:-1])
        body = r"""/?(?:[A-Za-z](?:= ?"[^"]*"?|= ?'[^']*'?|=[^\s<>]*|[\w\s:/-])*+)?"""
        tag = self._scan("<[^<>\n]*>?" if self._subtitles else rf"<(?:[!?](?:[A-Za-z][^<>]*)?|{body})>?")
        if len(tag) == _REACH and "=" in tag and not tag.endswith(">"):
            self._hidden_until = ">"
            return self._drop(len(tag))
        if not re.fullmatch(r"(?s)<[/!?]?\w.*>", tag):
            return self._take(1)
        return self._drop(len(tag)) if self._subtitles or tag[1] in "!?" else self._element(tag)

    def _element(self, tag: str) -> str:
        element = _Element(tag)
        name, opens = element.name, tag[1] != "/" and tag[-2] != "/"
        has_values = any(value is not None for value in element.attributes.values())
        if opens and name in _UNSPOKEN:
            return self._hide(tag, f"</{name}>")
        if opens and name == "sub" and (alias := element.attributes.get("alias")):
            self._hidden_until = "</sub>"
            return self._drop(len(tag)) + Tidier().feed(alias)
        if tag == "<sup>" and (power := re.fullmatch(r"<sup>(-?\d+|n)</sup>", self._scan(_POWER))):
            return self._drop(power.end()) + power[1].translate(str.maketrans("-0123456789n", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹ⁿ"))
        if tag == "<sup>" and self._scan("<sup>(?:<a?)?").endswith("a"):  # a link to a footnote
            return self._hide(tag, "</sup>")
        is_power = tag == "<sup>" and re.search(r"(?:\d|(?<![A-Za-z])[A-Za-z]|\))\Z", self._before)
        if is_power and (power := re.fullmatch(r"<sup>(?!st|nd|rd|th)(.+)</sup>", self._scan(_POWER))):
            return self._drop(power.end()) + f"^({power[1]})"
        is_known = (name in _BLOCKS or _INLINE.fullmatch(name)) and not element.attributes
        wraps_words = re.fullmatch(r"\n?\0\n|[\s.。]?\0\w", f"{self._before[-1:]}\0{self._text[len(tag) :][:1]}")
        if opens and not (has_values or is_known or (wraps_words and not element.attributes)):
            return self._take(1)  # a placeholder, a type's parameter, or `a<b and c>d`
        self._drop(len(tag), parts_words=name in ("s", "img", "sub") or not _INLINE.fullmatch(name))
        if name == "break":
            self._pause = None if tag[1] == "/" else element.attributes
            return " "
        if name in ("td", "th"):
            return ", " if tag[1] != "/" and re.search(r"[^\s,.!?;:，。！？、]\s?\Z", self._before) else " "
        return _BREAK if name in _BLOCKS else ""

    def _hide(self, opening: str, closing: str) -> str:
        """Within a line, a tag that is not closed soon is only being talked about."""
        if re.search(r"\w ?\Z", self._before) and "=" not in opening:
            ahead = self._scan(f"(?is)(?:(?!{closing}).)*(?:{closing})?")
            if not ahead.lower().endswith(closing):
                return self._take(1)
        self._hidden_until = closing
        return self._drop(len(opening))

    def _formula(self) -> str:
        """LaTeX, or else a dollar sign or a backslash's escape."""
        opening = self._scan(r"\$\$?|\\(?:[A-Za-z]+|.)?")
        if closing := {"$$": "$$", "\\(": "\\)", "\\[": "\\]"}.get(opening):
            formula = self._scan(rf"(?s)..(?:(?!{re.escape(closing)}|\n\n).)*(?:{re.escape(closing)})?")
            if len(formula) > 4 and formula.endswith(closing):
                return self._drop(len(formula), parts_words=True) + _plain_formula(formula[2:-2])
        elif opening == "$" and not self._before[-1:].isupper():
            formula = self._scan(_FORMULA + r"\$?")
            after = self._text[len(formula) :]
            is_whole = re.fullmatch(r"\$(?:\S(?:.*\S)?| [A-Za-z] | ?(?=.*[\\^_]|[a-z(].*[=<>]).* ?)\$", formula)
            if is_whole and not re.match(r"[\dA-Za-z{]" if re.match(r"\$[A-Za-z]{3}|.* \$", formula) else r"\d", after):
                return self._drop(len(formula), parts_words=True) + _plain_formula(formula[1:-1])
        elif re.fullmatch(_COMMAND, opening) and not re.search(r"[:\\]\w*\Z", self._before, re.ASCII):
            formula = self._scan(r"\\[A-Za-z]+(?:\{(?:[^{}\n]|\{[^{}\n]*+\}?)*+\}?){0,2}")
            return self._drop(len(formula), parts_words=True) + _plain_formula(formula)
        if opening[:2] == "\\n" and re.match(rf"[-\d\\(A-Z{CJK}]", self._text[2:]):  # a line end that was escaped twice
            return self._drop(2) + " "
        if opening[1:] in _LATEX_SIGNS and not re.search(r"(?:[:\\]|[A-Za-z]{3})\Z", self._before):  # in a path
            return self._drop(len(opening)) + _LATEX_SIGNS[opening[1:]]
        return self._take(2)[1] if re.fullmatch(r"\\[!-/:-@\[-`{-~]", opening) else self._take(len(opening))


def _emphasis_size(text: str, end: int) -> int:
    """How many marks at each side of `text[1:end]` enclose it all as emphasis."""
    state = _Spoken(text, _MARKDOWN, {}, [])
    state.pos, state.posMax = 1, end
    _MARKDOWN.inline.tokenize(state)
    for rule in _MARKDOWN.inline.ruler2.getRules(""):
        rule(state)
    tokens = [token for token in state.tokens if token.content or token.nesting]
    closed = next((token for token in tokens if token.nesting < 0 and not token.level), None)
    return len(tokens[0].markup) if tokens[0].nesting > 0 and closed is tokens[-1] else 0


def _plain_formula(latex: str) -> str:
    def braces(found: re.Match[str]) -> str:
        command, parts = found[1] or "", [part for part in found.groups()[1:] if part is not None]
        if not re.search(r"frac|sqrt|\^", command):
            return " " if command in ("\\begin", "\\end") else f" {' '.join(parts)} "
        parts = [part if re.fullmatch(r"-?[\w.\\]+", part) else f"({part})" for part in map(str.strip, parts)]
        quotient = re.sub(r"^([1-9]\d?)÷(?=(?:[2-9]|[1-9]\d)$)", r"\1/", "÷".join(parts))  # small ones are fractions
        return " " + quotient if "frac" in command else f"{command} {' '.join(parts)}".replace("^ ", "^")

    text = re.sub(r"\\\\", ", ", latex).replace("{,}", ",").replace("\\overline", "\\bar").replace(_SEAM, "")
    for pattern, plain in _LATEX_FORMS.items():
        text = re.sub(pattern.replace("@", r" ?(\{(?:[^{}]|\{[^{}]*\})*\}|\\[a-z]+|\w)"), plain, text)
    for _ in range(6):  # from the innermost outwards
        text = re.sub(r"(\\\w?frac)\{([^{}]*)\}\{([^{}]*)\}", braces, text)
        text = re.sub(r"(\\(?!\w?frac)[A-Za-z]+|[\^_])\{([^{}]*)\}", braces, text)
    text = re.sub(r"\\([A-Za-z]+)", lambda found: _LATEX_SIGNS.get(found[1], f" {found[1]} "), text)
    text = re.sub(r"\\[,;!]?|[{}&_]", " ", text.replace("\\%", "%"))
    return _SUM_AS_INDEX.sub(r"(\1)", " ".join(text.split())).replace("-", "−").replace("^°", "°")
