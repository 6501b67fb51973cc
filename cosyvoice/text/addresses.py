"""Web addresses, e-mail addresses, file names, IP addresses and numbers that are partly masked."""

import re

from cosyvoice.text.numerals import Numerals
from cosyvoice.text.rule import WORD_START, Match, Rules, follows

RULES = Rules()

_SIGNS = {
    "en": {
        ".": "dot",
        "/": "slash",
        "@": "at",
        "-": "dash",
        "_": "underscore",
        ":": "colon",
        "=": "equals",
        "+": "plus",
    },
    "zh": {".": "点", "/": "斜杠", "@": "at", "-": "杠", "_": "下划线", ":": "冒号", "=": "等于", "+": "加"},
    "ja": {
        ".": "ドット",
        "/": "スラッシュ",
        "@": "アット",
        "-": "ハイフン",
        "_": "アンダーバー",
        ":": "コロン",
        "=": "イコール",
    },
}
_ENDINGS = (
    "com|org|net|edu|gov|info|io|ai|dev|app|co|cn|jp|uk|de|fr|eu|ca|au|tv|xyz"
    "|txt|pdf|docx?|xlsx?|csv|json|ya?ml|toml|md|py|js|html|css|png|jpe?g|mp[34]|wav|zip|exe"
)
_PATH = r"(?:[/?#:][\w./?#:=&%+~@-]*[\w/])?"
_HOST = r"[\w-]+(?:\.[\w-]+)"


@RULES.reads(
    rf"{WORD_START}(?:(?:https?|ftp)://({_HOST}*{_PATH})/?|(?:mailto:)?([\w.+-]+@{_HOST}+)"
    rf"|(www\.{_HOST}+{_PATH}|\w[\w-]*(?:\.[\w-]+)*\.(?:{_ENDINGS})\b{_PATH})/?)"
)
def _address(found: Match, say: Numerals) -> str:
    signs = _SIGNS[say.language]
    parts = re.findall(r"[A-Za-z]+|\d+|.", re.sub(r"%[\dA-F]{2}", " ", found[found.lastindex or 0]).rstrip("/"))
    words = (say.digits(part) if part.isdigit() else part if part.isalpha() else signs.get(part, "") for part in parts)
    spoken = " ".join(filter(None, words))
    return re.sub(r" (?=[^ -~])|(?<=[^ -~]) ", "", spoken)


@RULES.reads(r"\d{1,3}(?:\.\d{1,3}){3}(?::\d{2,5})?(?!\.?\d)")
def _ip_address(found: Match, say: Numerals) -> str | None:
    if follows(found, r"[vV]|(?:ersion|版本号?|バージョン) ?"):
        return None
    signs = _SIGNS[say.language]
    words = [say.digits(part) or signs[part] for part in re.findall(r"\d+|.", found[0])]
    return (" " if say.language == "en" else "").join(words)


@RULES.reads(r"\d*(?:\*{3,20}+[ -]?){1,4}\d{2,}|\d{3,}\*{2,}(?:\d{2,}|(?!\d))|(?<=[xX]{3}-)\d+")
def _masked_number(found: Match, say: Numerals) -> str:
    groups = [say.digits(group) for group in re.findall(r"\d+", found[0])]
    return "，".join(groups).replace("一", "幺") if say.language == "zh" else ", ".join(groups)
