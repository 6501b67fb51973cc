"""Taking Markdown, HTML and emoji out of a sentence, while remembering where each character came from."""

import html
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

from cosyvoice.text.characters import CJK, CLOSERS, LATIN, STOPS, fold_width
from cosyvoice.text.tags import SOUNDS, STAND_INS, TAG

Replacement = str | Callable[[re.Match[str]], str]


@dataclass(frozen=True)
class Traced:
    text: str
    ends: list[int]  # for each character, where the source that it stands for ends

    def sub(self, pattern: re.Pattern[str], replacement: Replacement) -> "Traced":
        parts: list[str] = []
        ends: list[int] = []
        done = 0
        for found in pattern.finditer(self.text):
            new = replacement if isinstance(replacement, str) else replacement(found)
            parts += self.text[done : found.start()], new
            ends += self.ends[done : found.start()] + [self.ends[found.end() - 1]] * len(new)
            done = found.end()
        return Traced("".join(parts) + self.text[done:], ends + self.ends[done:]) if parts else self

    def has_speech(self) -> bool:
        return has_speech(self.text)


def has_speech(text: str) -> bool:
    return any(character.isalnum() or character in SOUNDS for character in text)


def _compatible(found: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", found[0])


def _steps(*steps: tuple[str, Replacement]) -> list[tuple[re.Pattern[str], Replacement]]:
    return [(re.compile(pattern), replacement) for pattern, replacement in steps]


_WIDE_THOUSANDS = re.compile("(?<=[０-９])，(?=[０-９]{3}(?![０-９]))")
_SPELLING = _steps(
    (r"\n+", " "),
    (rf"(?<=[{LATIN}])’(?=[{LATIN}])", "'"),
    (r".[\u0300-\u036f\u3099\u309a]+|[\u1100-\u11ff]+", lambda found: unicodedata.normalize("NFC", found[0])),
    # Half-width kana, ligatures, squared units and the "bold" letters of social media.
    (r"[\uff66-\uff9d][\uff9e\uff9f]?|[ﬀ-ﬆ㎀-㏟℃℉№\U0001d400-\U0001d7ff]", _compatible),
    (TAG.pattern, lambda found: STAND_INS[found[0]]),
)
_LINE_START = _steps(
    (r"^ ?(?:```|~~~)[\w+#-]*(?= |$)", ""),
    (r"^ ?(?:#{1,6} |#{2,6}|>(?![=\d]) ?|[-*+–] |[•·▪◦‣] ?|\[[ xX]\] |\| ?)+", ""),
)
_LIST_NUMBER = re.compile(rf"^ ?\**(\d{{1,3}})[.)]\**(?= ?\**([{CJK}])| \S)")
_HTML_NAMES = (
    "a|b|i|u|s|p|em|br|hr|ul|ol|li|h[1-6]|div|span|sub|sup|code|pre|img|table|t[rdh]|mark|small|del|blockquote"
)
_INLINE = _steps(
    (r"\]\((?:[^()\s]|\([^()\s]*\))*(?: \"[^\"]*\")?\)|\[\^\w{1,10}\]:?|!\[", ""),
    (
        rf"</?(?:{_HTML_NAMES})(?: [\w-]+=[^<>]*)? ?/?>",
        lambda found: " " if re.match("</?(br|p|li|t|div)", found[0]) else "",
    ),
    (r"<((?:https?://|[\w.+-]+@)[^<> ]+)>", lambda found: found[1]),
    (
        r"&(?:[a-z]{2,6}|#\d{2,5}|#x[\da-fA-F]{2,4});",
        lambda found: " ".join(f"<{html.unescape(found[0])}>".split())[1:-1],
    ),
    (r"(?<=\d)\*(?=\d)|(?<=\d )\*(?= \d)|\\times\b", "×"),
    (r"\\[()\[\]]|\\(?=[^\w\s])|[*`]+|~~|\$\$|#{2,}|={3,}", ""),
    (r"(?<![A-Za-z\d])_+|_+(?![A-Za-z\d])", ""),
    (
        r"[\[\]]",
        lambda found: " " if found.string[found.start() - 1 : found.start()].isalnum() and found[0] == "[" else "",
    ),
    (r"\|[| ]*$", ""),
    (r"\|[| ]*|[→⇒➡]|-+>|=>", ", "),
    (
        r"[\u2190-\u21ff\u2300-\u23ff\u2500-\u27bf\u2900-\u297f\u2b00-\u2bff\U0001f000-\U0001faff\u20e3©®™•‼⁉〰〽㊗㊙ℹ]+",
        " ",
    ),
    (r"(?<!\S)[:;]-?[()DP](?!\S)", " "),
    (r"[¼-¾⅐-⅞]", lambda found: " " + _compatible(found)),
    (r"[①-⑳]", lambda found: f" {_compatible(found)}, "),
    (r"(?<=\d)：(?=\d)", ":"),
    (rf"(?<=[{LATIN}])[，！？：；](?= ?[{LATIN}])", lambda found: _compatible(found) + " "),
    (r" {2,}", " "),
    # Marks left over from the sentence before.
    (rf"^(?:[ ,{STOPS.replace('.', '')}{CLOSERS[2:]}]|\.(?!\w))+", ""),
)


def respell(source: str) -> Traced:
    """One spelling for each character, and stand-ins for control tags."""
    traced = Traced(fold_width(_WIDE_THOUSANDS.sub(",", source)), list(range(1, len(source) + 1)))
    for pattern, replacement in _SPELLING:
        traced = traced.sub(pattern, replacement)
    return traced


def strip_markup(traced: Traced, starts_line: bool) -> Traced:
    if starts_line:
        for pattern, replacement in _LINE_START:
            traced = traced.sub(pattern, replacement)
        traced = traced.sub(_LIST_NUMBER, lambda found: found[1] + ("，" if found[2] else ","))
    for pattern, replacement in _INLINE:
        traced = traced.sub(pattern, replacement)
    return traced
