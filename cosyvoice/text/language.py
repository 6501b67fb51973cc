"""Which language's rules a sentence, or a number within it, is read by."""

import re
from dataclasses import dataclass

from cosyvoice.errors import InputError
from cosyvoice.text import lexicon
from cosyvoice.text.characters import CJK, HAN, KANA, LATIN

OTHER = "other"

_CODE = re.compile(r"([A-Za-z]{2,3})(?:[-_][A-Za-z0-9]{2,8})*")
_SHORT_CODES = {"eng": "en", "jp": "ja", "jpn": "ja", "zho": "zh", "chi": "zh", "cmn": "zh"}
_RULES_BY_CODE = {"en": "en", "ja": "ja", "zh": "zh", "yue": "zh"}
_TOKEN = re.compile(
    rf"(?P<kana>[{KANA}〒]|[(（][月火水木金土日][)）]|令和|平成)|(?P<han>[{HAN}])|(?P<wide>[，。、])"
    # Addresses, units, formulas and model names look the same in every language.
    r"|(?P<neutral>[A-Za-z]*(?:\d|[.@:/]+(?=[A-Za-z\d]))[!-~]*"
    r"|[A-Za-z][-+*/=<>^][!-~]*|(?<=[-+*/=<>^] )[A-Za-z]\b)"
    rf"|(?P<particle>(?:[ae]l|a[dnrs]|bin|ibn)-(?=[A-Z]))|(?P<latin>[{LATIN}]+(?:['’][{LATIN}]+)?)"
    # The vowel signs of Indic scripts are no letters to `re`.
    rf"|(?P<other>(?:[^\W\d_{CJK}²³µμΩπ]|[\u0900-\u0eff]){{2,}}|[\uac00-\ud7a3])"
)
_ENGLISH_SPELLING = re.compile(r"^(?:th|wh)|(?:ing|[^i]ed|ly|ness|ght|'s|n't)$")
_FOREIGN_SPELLING = re.compile(
    r"(?:ung|ungen|keit|heit|lich|isch|zione|zioni|mente|amos|emos|imos|ados|adas|eux|aux|ssa)$"
)
_ELISION = re.compile(r"(?:[cdjlmns]|qu|dell|all|un)'[aeiouhyéèê]")
_ENGLISH_BEFORE = re.compile(r"(?:[A-Za-z'\d]+,? ){2,6}[!-~]*$")


def check_language(language: str | None) -> None:
    rules_for(language)


def rules_for(language: str | None) -> str | None:
    """The rules that a language code asks for: "zh", "en", "ja" or OTHER. None leaves it to each sentence."""
    return (code := short_code(language)) and _RULES_BY_CODE.get(code, OTHER)


def short_code(language: str | None) -> str | None:
    """Without its region or script, and in its usual spelling: "ja" for "JP" or "jpn-JP"."""
    if language is None or language == "auto":
        return None
    code = _CODE.fullmatch(language) if isinstance(language, str) else None
    if not code:
        raise InputError(f"language must be a code such as 'en', 'zh', 'ja' or 'de', or None, but is {language!r}.")
    return _SHORT_CODES.get(code[1].lower(), code[1].lower())


@dataclass
class _Evidence:
    han: int = 0
    kana: int = 0
    only_chinese: int = 0
    only_japanese: int = 0
    wide_marks: int = 0
    other_script: int = 0
    latin: float = 0
    english: float = 0
    foreign: float = 0
    accents: int = 0
    has_weak_sign: bool = False
    before_particles: float | None = None  # `foreign` as it stood after the last name, while only particles follow

    def add(self, kind: str | None, token: str, is_first: bool) -> None:
        if kind == "han":
            self.han += 1
            self.only_chinese += not _encodes(token, "cp932") or token in "很您們這嗎"
            self.only_japanese += not _encodes(token, "gb2312") and not _encodes(token, "big5")
        elif kind == "kana":
            self.kana += 1
        elif kind == "wide":
            self.wide_marks += 1
        elif kind == "other":
            self.other_script += 1
        elif kind == "latin":
            self._add_latin(token.replace("’", "'"), is_first)

    def _add_latin(self, token: str, is_first: bool) -> None:
        word = token.lower()
        is_name = token != word and not (is_first and token == word.capitalize())
        if token != word and self.before_particles is not None:  # "Leonardo da Vinci" is a name in any language
            self.foreign = self.before_particles + (self.foreign - self.before_particles) * 0.2
        if token != word or word not in lexicon.NAME_PARTICLES:
            self.before_particles = self.foreign if token != word and word not in lexicon.NOT_ENGLISH else None
        self.latin += 2 if word in lexicon.ENGLISH or token in lexicon.MAYBE_ENGLISH else 0.5 if token != word else 1
        if word in lexicon.ENGLISH:
            self.english += 0.2 if is_name else 1
        elif word in lexicon.MAYBE_ENGLISH or _ENGLISH_SPELLING.search(word):
            self.english += 0.15 if word in ("a", "in") else 0.3  # these two are everywhere
        elif token in ("Al", "El", "La", "Le", "Los", "Las", "De", "Di", "Da", "Del"):  # as likely to begin a name
            self.foreign += 0.25 * is_first
        elif len(word) == 1 and word.isascii():  # a variable, as often as not
            self.has_weak_sign |= word in lexicon.NOT_ENGLISH
        elif not is_name and (word in lexicon.NOT_ENGLISH or _ELISION.match(word)):
            self.foreign += 1
        elif token in lexicon.GERMAN_NOUNS or (not is_name and _FOREIGN_SPELLING.search(word)):
            self.foreign += 0.7
        elif not is_name and word in lexicon.MAYBE_NOT_ENGLISH:
            self.foreign += 0.25
        elif not word.isascii() and word not in lexicon.LOANWORDS:
            self.accents += 1 if is_name else 2 if is_first else 3
        elif not is_name and word.endswith(("ato", "ito", "uto", "ado", "ido", "os", "ez")):
            self.has_weak_sign = True  # counted once: tomato, avocado and photos are English

    def is_decisive(self) -> bool:
        cjk = self.han + self.kana
        if cjk:
            return cjk >= 4 + self.latin and abs(self.kana - self.only_chinese) >= 2
        return (
            not -3 < self.english - self.foreign < (1.5 if self.foreign else 1.25)
            or self.other_script >= 3 + self.latin
        )

    def verdict(self, previous: str | None) -> str:
        cjk = self.han + self.kana
        if self.other_script * (1 if self.english >= 1 else 3) > max(cjk, self.latin):
            return OTHER
        if cjk and (cjk > self.latin or not self.english + self.foreign):
            japanese = self.kana + self.only_japanese - self.only_chinese
            return "ja" if japanese > 0 or (japanese == 0 and previous == "ja" and self.han < 12) else "zh"
        if not self.latin or (self.wide_marks and self.english < 1 and self.latin < 4):
            return previous or ("zh" if self.wide_marks else "en")
        foreign = (
            self.foreign + min((self.accents + self.has_weak_sign) * 0.25, 0.9) + (0.5 if previous == OTHER else 0)
        )
        # English borrows phrases far more often than other languages borrow its small words.
        if foreign > self.english * (2 if self.english >= 1 else 1) + 0.26:
            return OTHER
        return previous if previous in ("zh", "ja") and not self.english and self.latin <= 1 else "en"


def detect(text: str, previous: str | None) -> tuple[str, bool]:
    """A sentence's language, and whether it is settled: reading stops there, so no further text can change it."""
    evidence = _Evidence()
    for index, token in enumerate(_TOKEN.finditer(text)):
        evidence.add(token.lastgroup, token[0], is_first=index == 0)
        if evidence.is_decisive():
            return evidence.verdict(previous), True
    return evidence.verdict(previous), False


def language_at(text: str, position: int, sentence_language: str) -> str:
    """A number in the middle of a phrase of another language goes with that phrase."""
    before, after = text[max(position - 60, 0) : position], text[position : position + 60]
    if sentence_language == "en":
        left = re.search(rf"([{CJK}]+) ?[!-~]*$", before)
        right = re.match(rf"[!-~°¥]*( ?)([{CJK}]{{1,3}})", after)
        if right and (left or (not right[1] and after[0].isdigit())):
            return "ja" if re.search(f"[{KANA}]", (left[1] if left else "") + right[2]) else "zh"
    elif sentence_language != OTHER and not re.match(rf"[!-~]* ?[{CJK}]", after):
        left = _ENGLISH_BEFORE.search(before)
        if left and any(word in lexicon.ENGLISH or word == "is" for word in left[0].lower().split()):
            return "en"
    return sentence_language


def _encodes(character: str, encoding: str) -> bool:
    return bool(character.encode(encoding, errors="ignore"))
