"""English abbreviations. Each needs its full stop or its context, so that no plain word is taken for one."""

from cosyvoice.text.english_dates import keep_final_stop
from cosyvoice.text.numerals import Numerals
from cosyvoice.text.rule import WORD_END, WORD_START, Match, Rules, any_of, follows, precedes

RULES = Rules()


def _table(text: str) -> dict[str, str]:
    return {short: full for short, _, full in (entry.strip().partition(" ") for entry in text.split(","))}


_BEFORE_NAME = _table("""
    Dr Doctor, Mr Mister, Mrs Missus, Prof Professor, St Saint, Mt Mount, Capt Captain, Lt Lieutenant, Sgt Sergeant,
    Gov Governor, Sen Senator
""")
_AFTER_NAME = _table("St Street, Dr Drive, Ave Avenue, Rd Road, Blvd Boulevard, Ln Lane")
_BEFORE_NUMBER = _table("""
    No number, Nos numbers, Fig figure, Vol volume, Ch chapter, Apt apartment, Ext extension, ext extension, pp pages,
    p page, Eq equation, Sec section
""")
_ANYWHERE = _table("""
    e.g. for example, E.g. For example, i.e. that is, I.e. That is, etc. et cetera, vs. versus, vs versus,
    approx. approximately, Approx. Approximately, Jr. Junior, Dept. Department, Ltd. Limited
""")
_ROMAN_VALUES = {"I": 1, "V": 5, "X": 10}
_NUMBERED = r"\b(?i:chapter|part|act|scene|volume|book|war|phase|stage|type|section|level|class|episode|title) "
_MONARCH = r"\b(?:Henry|Louis|George|Edward|Charles|Elizabeth|Richard|James|William|Philip|Paul|Pius|Leo|Benedict) "
STREET = rf"(?:{any_of(_AFTER_NAME)}|{any_of(_AFTER_NAME.values())}|Way|Court|Place|Terrace)\b"


@RULES.reads(rf"{WORD_START}({any_of(_AFTER_NAME)})\.")
def _street(found: Match, say: Numerals) -> str | None:
    is_title = found[1] in _BEFORE_NAME and precedes(found, " [A-Z]")
    if is_title and found[1] == "Dr":
        return "Drive." if follows(found, r"(?<![\d:])(?<![Ii]n )(?<![Aa]t )\d+ (?:[A-Z][a-z]+ ){1,2}") else None
    is_numbered = follows(found, r"\d\w* (?:[NSEW]\. )?(?:[A-Z]\w* ){1,3}|\d(?:st|nd|rd|th) ")
    is_named = follows(found, r"\w,? [A-Z][a-z]+ ") and not is_title
    return _AFTER_NAME[found[1]] + keep_final_stop(found) if is_numbered or is_named else None


@RULES.reads(rf"{WORD_START}({any_of(_BEFORE_NAME)})\.(?= ?[A-Z]| and Mrs)")
def _title(found: Match, say: Numerals) -> str:
    return _BEFORE_NAME[found[1]]


@RULES.reads(rf"{WORD_START}(?<!\.)({any_of(_BEFORE_NUMBER)})\.(?= ?\d)")
def _label(found: Match, say: Numerals) -> str | None:
    is_answer = (
        found[1] == "No"
        and follows(found, r"^\W*")
        and precedes(found, r" \d+(?: (?:more|of|people|[a-z]{2,}[^s ]s)\b|%)")
    )
    return None if is_answer else _BEFORE_NUMBER[found[1]]


@RULES.reads(rf"{WORD_START}{any_of(_ANYWHERE)}{WORD_END}")
def _anywhere(found: Match, say: Numerals) -> str:
    return _ANYWHERE[found[0]] + keep_final_stop(found)


@RULES.reads(rf"{WORD_START}(?=[IVX]{{2}})X{{0,3}}(?:IX|IV|V?I{{0,3}}){WORD_END}")
def _roman_numeral(found: Match, say: Numerals) -> str | None:
    values = [_ROMAN_VALUES[letter] for letter in found[0]]
    value = sum(-this if this < after else this for this, after in zip(values, [*values[1:], 0], strict=True))
    if follows(found, _MONARCH):
        return f"the {say.ordinal(value)}"
    return say.cardinal(value) if follows(found, _NUMBERED) else None
