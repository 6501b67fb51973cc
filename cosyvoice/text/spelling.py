"""One spelling for each character and symbol of a sentence, remembering where each came from."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

from cosyvoice.text.characters import CJK, CLOSERS, LATIN, STOPS, fold_width
from cosyvoice.text.tags import SOUND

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


def has_speech(text: str) -> bool:
    return bool(re.search(rf"[^\W_]|[★✓✗{SOUND}]", text))


def _compatible(found: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", found[0])


def _picture(found: re.Match[str]) -> str:
    """Most are ornament. A rating, a tick that is a value by itself, and a trend are not."""
    marks, before, after = found[0], found.string[: found.start()][-2:], found.string[found.end() :][:1]
    if re.fullmatch("[★⭐]{1,10}☆{0,9}", marks) and (before[-1:].isdigit() or (marks[1:] and not after.isalpha())):
        return marks.replace("⭐", "★")
    if marks in "✅✔✓☑❌✗✘❎" and (re.search("[,:：] ?$", before) or after == ",") and after in ",.，。":
        return "✓" if marks in "✅✔✓☑" else "✗"
    return marks if re.fullmatch("[○⌘♭♯]+", marks) or (marks in "↑↓▲△▼" and after.isdigit()) else " "


def _steps(*steps: tuple[str, Replacement]) -> list[tuple[re.Pattern[str], Replacement]]:
    return [(re.compile(pattern), replacement) for pattern, replacement in steps]


_WIDE_THOUSANDS = re.compile("(?<=[０-９])，(?=[０-９]{3}(?![０-９]))")
_CHARACTERS = _steps(
    (r"\n+", " "),
    (rf"(?<=[{LATIN}])’(?=[{LATIN}])", "'"),
    (r".[\u0300-\u036f\u3099\u309a]+|[\u1100-\u11ff]+", lambda found: unicodedata.normalize("NFC", found[0])),
    # Half-width kana, ligatures, squared units, subscripts and the "bold" letters of social media.
    (r"[\uff66-\uff9d][\uff9e\uff9f]?|[ﬀ-ﬆ㎀-㏟℃℉№\U0001d400-\U0001d7ff]", _compatible),
    (r"[₀-₉]+", lambda found: " " + _compatible(found)),
)
_LIST_NUMBER = re.compile(rf"^ ?(\d{{1,3}})[.)](?= ?([{CJK}])| \S)")
_SYMBOLS = _steps(
    (rf"(?:(?<=[a-z]{{4}})|(?<=[.,。，])|(?<=[{CJK}])(?<!米))[⁰¹²³⁴-⁹]+", " "),  # a footnote
    (r"(?![²³](?![⁰¹²³⁴-⁹]))⁻?[⁰¹²³⁴-⁹ⁿ]+", lambda found: "^" + _compatible(found)),
    (r"(?<![\w)%])(?<![\w)%] )−|(?<= )−(?=\d)|(?<=[温为是は])−", "-"),  # a sign, not a subtraction
    (r"(?<=\w)[\[\]]+(?=[\w.,]?\w)|(?<=\d[.,:])[\[\]]+|~~+|`+|#{2,}|={4,}|(?<= )\|[| ]*$", " "),
    (r"[\[\]]", ""),
    (r"(?<= )\|(?: \|)* |[→⇒➡]|-+>|=>", ", "),
    (
        r"[\u2190-\u21ff\u2300-\u23ff\u2500-\u2775\u2794-\u27bf\u2900-\u297f\u2b00-\u2bff\U0001f000-\U0001faff"
        r"\u20e3©®™•‼⁉〰〽㊗㊙ℹ]+",
        _picture,
    ),
    (r"(?<!\S)[:;]-?[()DP](?!\S)", " "),
    (r"[¼-¾⅐-⅞]", lambda found: f" {_compatible(found)}" + " " * found.string[found.end() :][:1].isdigit()),
    (r"[①-⑳❶-➓]", lambda found: f" {unicodedata.numeric(found[0]):.0f}, "),
    (r"(?<=\d)：(?=\d)", ":"),
    (rf"(?<=[{LATIN}])[，！？：；](?= ?[{LATIN}])", lambda found: _compatible(found) + " "),
    (r" {2,}", " "),
    # Marks left over from the sentence before.
    (rf"^(?:[ ,，{STOPS.replace('.', '')}{CLOSERS[2:]}]|\.(?!\w))+", ""),
)


def respell(source: str) -> Traced:
    traced = Traced(fold_width(_WIDE_THOUSANDS.sub(",", source)), list(range(1, len(source) + 1)))
    for pattern, replacement in _CHARACTERS:
        traced = traced.sub(pattern, replacement)
    return traced


def simplify_symbols(traced: Traced, starts_line: bool) -> Traced:
    """Leave only the symbols that the rules read, or that the model should see."""
    if starts_line:
        traced = traced.sub(_LIST_NUMBER, lambda found: found[1] + ("，" if found[2] else ","))
    for pattern, replacement in _SYMBOLS:
        traced = traced.sub(pattern, replacement)
    return traced
