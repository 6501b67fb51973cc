"""Classes of characters, and cleaning: one spelling for each character and symbol."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

# These are the insides of regular-expression classes.
HAN = "\u3005\u3007\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
KANA = "\u3041-\u309f\u30a1-\u30fa\u30fc-\u30ff\uff66-\uff9f"
CJK = HAN + KANA
CJK_PUNCTUATION = "、。，！？：；（）「」『』《》〈〉【】・"
LATIN = "A-Za-zÀ-ÖØ-öø-ɏ\u1e00-\u1eff"
FACTOR = "长宽高底径积价量率速数额金"  # what a word ends or starts with that may be multiplied, as in 长*宽
STOPS = ".!?…。！？।؟۔"
PAUSES = ",;:，；：、—،"
CLOSERS = "\"'”’»)）」』》】"
# While text is read, each of the model's tags is one private-use character, so that no rule can reach inside it.
SOUND = "\U000f0000-\U000f3fff"
OPENING = "\U000f4000-\U000f7fff"
CLOSING = "\U000f8000-\U000fbfff"
SILENT = "\U000fc000-\U000fffff"  # such as the end of a prompt
STAND_IN = SOUND + OPENING + CLOSING + SILENT

_INVISIBLE = re.compile(
    "[\x00-\x08\x0e-\x1f\x7f-\x84\x86-\x9f\xad\u034f\u061c\u180e\u200b\u200e\u200f\u202a-\u202e\u2060-\u206f"
    "\ud800-\uf8ff\ufe00-\ufe0f\ufeff\ufff9-\uffff\U000e0000-\U0010ffff]"
)
_JOINER = re.compile("(?<![\u0600-\u0dff])[\u200c\u200d]")  # part of the spelling in Arabic and Indic scripts only
_LINE_END = re.compile("\r\n|[\r\x0b\x0c\x85\u2028]")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]")
_UNFINISHED_COLOUR_CODE = re.compile(r"\x1b(?:\[[0-9;?]{0,32})?\Z")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F) if chr(code) not in CJK_PUNCTUATION}
_LOOKALIKES = _FULL_WIDTH | str.maketrans("￥￡￦‐‑‒―〜｡､ʼ〔〕", "¥£₩---—~。、'（）")
_LOOKALIKES |= str.maketrans("∗∶˜∼➕﹢➖﹣✖✕➗∕﹤﹥﹦﹪∣⇔", "*:~~++−-××÷/<>=%|⟺")


class Tidier:
    """Drops what cannot be seen, indentation and repeated blanks from text that arrives in pieces."""

    def __init__(self) -> None:
        self._held = ""
        self._before = "\n\n"
        self._after_return = False

    def feed(self, piece: str) -> str:
        text = self._held + piece
        self._held = found[0] if (found := _UNFINISHED_COLOUR_CODE.search(text)) else ""
        if not (text := _INVISIBLE.sub("", _COLOUR_CODE.sub("", text.removesuffix(self._held)))):
            return ""
        unseen = text.removeprefix("\n") if self._after_return else text
        self._after_return = text.endswith("\r")
        text = _JOINER.sub("", self._before + _LINE_END.sub("\n", unseen).replace("\u2029", "\n\n"))
        text = re.sub(r"\n{3,}", "\n\n", re.sub(r"(?<=\s) +", "", re.sub(r"[^\S\n]", " ", text)))
        self._before = re.sub("[\u200c\u200d]", "x", text[-2:])
        return text[2:]


def fold_width(text: str) -> str:
    """Full-width letters, digits and symbols as ASCII, character for character. CJK punctuation stays."""
    return text.translate(_LOOKALIKES)


_UNSPACED = re.compile(f"[{CJK}{CJK_PUNCTUATION}]")


def is_unspaced(character: str) -> bool:
    """Whether the character belongs to a script that puts no spaces between words."""
    return bool(_UNSPACED.match(character))


def gap_between(left: str, right: str) -> str:
    """What goes between two sentences."""
    return "" if not left or is_unspaced(left.rstrip(CLOSERS)[-1:]) or is_unspaced(right[:1]) else " "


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
    """Most are ornament. A rating, a cross, a tick that is a value by itself, and a trend are not."""
    marks, before, after = found[0], found.string[: found.start()][-2:], found.string[found.end() :][:1]
    if re.fullmatch("[★⭐]{1,10}☆{0,9}", marks) and (before[-1:].isdigit() or (marks[1:] and not after.isalpha())):
        return marks.replace("⭐", "★")
    if re.search("[❌✗✘❎🚫⛔]", marks):
        return ", ✗" if before.rstrip()[-1:].isalnum() else "✗"
    if marks in "✅✔✓☑" and (re.search("[,:：] ?$", before) or after == ",") and after in ",.，。":
        return "✓"
    is_trend = marks in "↑↓" and re.search(rf"[\dA-Z%压值糖{FACTOR}] ?$", before)
    return marks if re.fullmatch("[○⌘♭♯⌋⌉⊿]+", marks) or is_trend or (marks in "↑↓▲△▼" and after.isdigit()) else " "


def _loss(found: re.Match[str]) -> str:
    """Accounts put a loss in brackets. It stands where a value is due, as an aside or an item's number does not."""
    before, after = found.string[: found.start()][-8:], found.string[found.end() :][:8]
    in_row = re.search("[.%]", found[1]) and re.search(r"(?:[^ -~]|[\d%]|\d{3}\)), $", before) and after[:1] in ","
    is_due = re.search(r"(?:^|[为达:：=]|\b(?:was|were|of|to|from)|,(?= )) ?$", before) or re.match("[万亿]?元", after)
    # A Chinese quiz puts its answers in brackets too, but without a comma for thousands.
    is_amount = re.search(r",\d{3}" + "|[$€£%]" * before.isascii(), found[1])
    return f"-{found[1]}" if in_row or (is_due and is_amount) or re.match("%| [mb]illion", after) else found[0]


def _listed(found: re.Match[str]) -> str:
    """These commas part the members of a list, where elsewhere they would mark thousands."""
    return found[0].replace(",", ", ")


def _steps(*steps: tuple[str, Replacement]) -> list[tuple[re.Pattern[str], Replacement]]:
    return [(re.compile(pattern), replacement) for pattern, replacement in steps]


_WIDE_THOUSANDS = re.compile("(?<=[０-９])，(?=[０-９]{3}(?![０-９]))")
_CHARACTERS = _steps(
    (r"\n+", " "),
    (rf"(?<=[{LATIN}])’(?=[{LATIN}])", "'"),
    (r".[\u0300-\u036f\u3099\u309a]+|[\u1100-\u11ff]+", lambda found: unicodedata.normalize("NFC", found[0])),
    # Half-width kana, radicals from PDF files, ligatures, squared units, subscripts and social media's "bold" letters.
    (r"[\uff66-\uff9d][\uff9e\uff9f]?|[\u2f00-\u2fd5ﬀ-ﬆ㎀-㏟℃℉№\U0001d400-\U0001d7ff]", _compatible),
    (r"[₀-₉]+", lambda found: " " + _compatible(found)),
)
# After a list's number and its dot, these are no decimals.
_WHOLE = r"(?:19|20)\d\d(?:年|[-/.]\d)|24小时|[1-9]\d*(?:00(?!万|亿)[^ -~]|0(?:分钟|[天个人次])|周岁|名|月份|世纪)"
_LIST_NUMBER = re.compile(rf"^ ?(?!0\.\d)(\d{{1,3}}(?:\.\d+(?=\.))*+)(?:[.)]|-(?= \D\D))(?= ?([{CJK}]|{_WHOLE})| \S)")
_END = r" ?[-+−]? ?[A-Za-z\d.∞π]{1,12} ?"  # of an interval that is open at one end
_SYMBOLS = _steps(
    (rf"(?:(?<=[a-z]{{4}})|(?<=[.,。，])|(?<=[{CJK}])(?<!米))[⁰¹²³⁴-⁹]+", " "),  # a footnote
    (r"(?![²³](?![⁰¹²³⁴-⁹]))⁻?[⁰¹²³⁴-⁹ⁿ]+", lambda found: "^" + _compatible(found)),
    (r"\^\{([-+\da-z]{1,8})\}", lambda found: f"^({found[1]})"),
    (r"(?<=[\d /ck]m)\^[23](?!\.?\d)", lambda found: "²" if found[0] == "^2" else "³"),
    (r"(?:(?<![\w)%!|])(?<![\w)%!|] )|(?<= )(?=−\d)|(?<=[温为是は]))−(?![A-Za-zα-ω(])", "-"),  # a number's sign
    (r"(?<=[a-z\d])∧(?=\d)", "^"),
    (r"(\.\d{1,4} ?[×x*] ?10)(?=[-−]\d\d?(?![\d.]| ?=))", lambda found: found[0] + "^"),  # an exponent that fell
    (r"(?<=[\d)a-z])·(?=[\w(]{1,8} ?=|[a-z(]\b)", "⋅"),
    (r"△(?=[A-Z]{3})", "⊿"),
    (r"(?<=(?<![A-Za-z\d])[a-z]) ?(?:→|->) ?(?=[-+−]?∞|0)", "⟼"),
    (rf"\({_END},{_END}\]", lambda found: _listed(found)[:-1] + ")⟮"),
    (rf"(?<![!-~])\[{_END},{_END}\)", lambda found: f"({_listed(found)[1:]}⟯"),
    (r"(?:[\[{]|(?<=[点间标围A-Za-z])[(（])-?\d{1,3}(?:,\d\d?)*(?:,-?[1-9]\d\d)+[\]})）]", _listed),
    (r"(?<![\d,.])\d{1,3}(?:,\d\d?)+(?:,[1-9]\d\d)+(?![\d.]|,0)", _listed),  # a short group is no thousand
    (r"\[([!-Z^-~\\]{,40}(?:a-z|A-Z|0-9)[!-Z^-~\\]{,40})\](?=[+*{\\])", lambda found: f"⟦{found[1]}⟧"),
    (r"\[(\^[-\w]{1,20})\]", lambda found: f"⟦{found[1]}⟧"),  # classes in a regular expression
    (r"(?<=\d)\], ?\[(?=\d+,)", "; "),
    (r"(?<![\d%])(-[\d.,]{1,20}[%万亿元]{,2})-(?=-\d)", lambda found: f"{found[1]}~"),  # both ends are negative
    (r"(?<=[\d%元])(?:--|——|~~)(?=\d)", lambda found: found[0][0].replace("—", "-")),
    (r"(?<=\w)[\[\]]+(?=[\w.,]?\w)|(?<=\w)\[(?=-\d)|(?<=\d[.,:])[\[\]]+|~~+|`+|#{2,}|={4,}|(?<= )\|[| ]*$", " "),
    (r"[\[\]]", ""),
    (r"(?<=[\d%]) ?(?:→|[-—=]>) ?(?=\$?\d|[A-Za-z]+[-/]?\d)(?!\w+ ?=)", "~"),
    (r":\+1:", "✅"),
    (r"→|->", lambda found: "⟶" if re.search(r"\d\S{,8} \+ ", found.string[: found.start()][-48:]) else found[0]),
    (r"(?<= )\|(?: \|)* |[→⇒➡]|[-—]+>|=>", ", "),
    (r"([$€£¥]) ?(?:\((\d[\d,.]*(?:m|bn)?)\)|-(?=\d))", lambda found: f"-{found[1]}{found[2] or ''}"),
    (r"[(（]([$€£]?\d[\d,]*(?:\.\d+)?(?:%| [mb]illion)?)[)）](?! ?[-+*/×÷^(])", _loss),
    (r"××+", lambda found: "X" * len(found[0])),  # a name or number that is withheld
    (r"(?:(?<=[,，:：(（])|(?<=[,:] ))(?<![-−+], )(?<![-−+乘].)(?<!乘[号法以].)×(?= ?(?:[,，)）。；]|$))", "✗"),
    (r"▼(?=[\d.]+%)", "↓"),
    (
        r"[\u2190-\u21ff\u2300-\u23ff\u2500-\u2775\u2794-\u27bf\u2900-\u297f\u2b00-\u2bff\U0001f000-\U0001faff"
        r"\u20e3©®™•‼⁉〰〽㊗㊙ℹ]+",
        _picture,
    ),
    (r"√(?! ?[A-Za-z\d(（{α-ω]|[-|])", "✓"),
    (r"(?<!\S)[:;]-?[()DP](?!\S)", " "),
    (r"[¼-¾⅐-⅞]", lambda found: f" {_compatible(found)}" + " " * found.string[found.end() :][:1].isdigit()),
    (r"[①-⒛❶-➓㈠-㈩]", lambda found: f" {unicodedata.numeric(found[0]):.0f}, "),
    (r"(?<=\d)：(?=\d)|(?<=[a-jl-mo-z])！(?==)", _compatible),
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
