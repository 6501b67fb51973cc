"""Classes of characters, and the cleaning that needs no context."""

import re

# These are the insides of regular-expression classes.
HAN = "\u3005\u3007\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
KANA = "\u3041-\u309f\u30a1-\u30fa\u30fc-\u30ff\uff66-\uff9f"
CJK = HAN + KANA
CJK_PUNCTUATION = "、。，！？：；（）「」『』《》〈〉【】・"
LATIN = "A-Za-zÀ-ÖØ-öø-ɏ\u1e00-\u1eff"
STOPS = ".!?…。！？।؟۔"
PAUSES = ",;:，；：、—،"
CLOSERS = "\"'”’»)）」』》】"

_INVISIBLE = re.compile(
    "[\x00-\x08\x0e-\x1f\x7f-\x84\x86-\x9f\xad\u034f\u061c\u180e\u200b\u200e\u200f\u202a-\u202e\u2060-\u206f"
    "\ud800-\uf8ff\ufe00-\ufe0f\ufeff\ufff9-\uffff\U000e0000-\U0010ffff]"
)
_JOINER = re.compile("(?<![\u0600-\u0dff])[\u200c\u200d]")  # part of the spelling in Arabic and Indic scripts only
_LINE_END = re.compile("\r\n|[\r\x0b\x0c\x85\u2028]")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]")
_UNFINISHED_COLOUR_CODE = re.compile(r"\x1b(?:\[[0-9;?]{0,32})?\Z")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F) if chr(code) not in CJK_PUNCTUATION}
_LOOKALIKES = _FULL_WIDTH | {
    ord(odd): ord(plain) for odd, plain in zip("￥￡￦‐‑‒〜｡､ʼ➕➖✖➗", "¥£₩---~。、'+−×÷", strict=True)
}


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
