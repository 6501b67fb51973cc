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
    # Joiners are part of the spelling in Arabic and Indic scripts only.
    "|(?<![\u0600-\u0dff])[\u200c\u200d]"
)
_LINE_END = re.compile("\r\n|[\r\x0b\x0c\x85\u2028]")
_WHITESPACE = re.compile(r"\s{2,}|[^\S \n]")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F) if chr(code) not in CJK_PUNCTUATION}
_LOOKALIKES = _FULL_WIDTH | {
    ord(odd): ord(plain) for odd, plain in zip("￥￡￦−‐‑‒〜｡､ʼ", "¥£₩----~。、'", strict=True)
}


def tidy(text: str) -> str:
    """Drop what cannot be seen, and leave one space, one line end or one blank line for each run of whitespace."""
    text = _LINE_END.sub("\n", _INVISIBLE.sub("", text)).replace("\u2029", "\n\n")
    return _WHITESPACE.sub(lambda run: "\n" * min(run[0].count("\n"), 2) or " ", text)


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
