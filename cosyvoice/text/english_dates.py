"""English dates, years, decades and clock times."""

import re

from cosyvoice.text import signs
from cosyvoice.text.lexicon import MONTHS, SHORT_MONTHS
from cosyvoice.text.numerals import Numerals
from cosyvoice.text.rule import WORD_END, WORD_START, Match, Rules, any_of, follows, precedes
from cosyvoice.text.units import UNIT

RULES = Rules()

MONTH = rf"(?:{any_of(MONTHS)}|{any_of(SHORT_MONTHS)}){WORD_END}"
_DAY = r"(?:3[01]|[12]\d|0?[1-9])"
_HALF_DAY = rf"(?: ?([AaPp])(?:\.[Mm]\.?|[Mm]){WORD_END})"
_DURATION_CUE = r"(?i:time of|record of|finished in|ran it in|lasted|took|lasts|duration\W*(?:is|of)?) "


def year(value: int, say: Numerals) -> str:
    """In pairs, as house and room numbers are read too."""
    high, low = divmod(value, 100)
    if not high or (high % 10 == 0 and low < 10):
        return say.cardinal(value)
    return f"{say.cardinal(high)} {_pair(low, say) or 'hundred'}"


def plural(number: str) -> str:
    return re.sub("x$", "xe", re.sub("y$", "ie", number)) + "s"


def keep_final_stop(found: Match) -> str:
    """An abbreviation's full stop is also the sentence's when it comes last."""
    return "." if found[0].endswith(".") and found.end() == len(found.string) else ""


def _pair(value: int, say: Numerals) -> str:
    return "" if not value else f"oh {say.cardinal(value)}" if value < 10 else say.cardinal(value)


def _month(written: str) -> str:
    return next(month for month in MONTHS if month.startswith(written[:3]))


def _date(year_written: str, month: int, day: int, say: Numerals) -> str | None:
    if not (1 <= month <= 12 and 1 <= day <= 31):
        return None
    spoken_year = year(int(year_written), say) if len(year_written) == 4 else _pair(int(year_written), say)
    return f"{MONTHS[month - 1]} {say.ordinal(day)}, {spoken_year or 'two thousand'}"


@RULES.reads(r"([12]\d{3})([-/.])(\d\d?)\2(\d\d?)(?!\.?\d)(T(?=\d))?")
def _year_first_date(found: Match, say: Numerals) -> str | None:
    date = _date(found[1], int(found[3]), int(found[4]), say)
    return date + " at" * bool(found[5]) if date and not signs.holds_minus(found) else None


@RULES.reads(r"(\d\d?)([-/.])(\d\d?)\2([12]\d{3}|(?<=/)\d\d)(?![./]?\d)")
def _year_last_date(found: Match, say: Numerals) -> str | None:
    if signs.holds_minus(found):
        return None
    month, day = int(found[1]), int(found[3])
    if month > 12 or (found[2] == "." and day <= 12):
        month, day = day, month
    return _date(found[4], month, day, say)


@RULES.reads(r"(1[0-2]|0?[1-9])/(" + _DAY + r")(?![/\d])")
def _month_and_day(found: Match, say: Numerals) -> str | None:
    if not signs.month_and_day(found):
        return None
    return f"{MONTHS[int(found[1]) - 1]} {say.ordinal(int(found[2]))}"


@RULES.reads(rf"{WORD_START}({any_of(SHORT_MONTHS)})\.?(?= \d)")
def _short_month(found: Match, say: Numerals) -> str:
    return _month(found[1])


@RULES.reads(rf"({_DAY})(?:st|nd|rd|th)?(?: of)? ({MONTH})(?:\.(?= \d))?")
def _day_before_month(found: Match, say: Numerals) -> str | None:
    if follows(found, rf"{MONTH}\.? "):
        return None
    return f"{'' if follows(found, '[Tt]he ') else 'the '}{say.ordinal(int(found[1]))} of {_month(found[2])}"


@RULES.reads(rf"({_DAY})(?: ?[-–] ?({_DAY}))?{WORD_END}(?![.,:]\d| ?{UNIT}{WORD_END})")
def _day_after_month(found: Match, say: Numerals) -> str | None:
    if not follows(found, rf"\b{MONTH}\.? "):
        return None
    return " to ".join(say.ordinal(int(day)) for day in found.groups() if day)


@RULES.reads(rf"(?:(1\d|20)|{WORD_START}['’])?(\d0)['’]?s{WORD_END}")
def _decade(found: Match, say: Numerals) -> str | None:
    cue = r"(?i:\b(?:the|his|her|their|my|your|our|early|mid|late|low(?:er)?|upper|high|\d0s(?:,| and| or| to)?)[ -])"
    is_bare = found[0][0].isdigit() and not found[1]
    is_usual = found[2] in ("70", "80", "90") and not follows(found, r"\b(?:wait\w*|took|takes|in|after|for|every|of) ")
    if is_bare and not (is_usual or follows(found, cue) or precedes(found, " (?:music|hit|song|movie|style|band|kid)")):
        return None
    if found[0] == "1000s" and precedes(found, " of "):
        return "thousands"
    return plural(year(int((found[1] or "") + found[2]), say))


@RULES.reads(r"(1\d{3}|20\d\d) ?[-–—/] ?(1\d{3}|20\d\d|\d\d)(?![-\d])")
def _years(found: Match, say: Numerals) -> str | None:
    if (
        int(found[1][-len(found[2]) :]) >= int(found[2])
        or signs.holds_minus(found)
        or precedes(found, rf" ?{UNIT}{WORD_END}| [a-z]+[^s ']s\b(?<!was)")
    ):
        return None
    return f"{year(int(found[1]), say)} to {year(int(found[2]), say)}"


@RULES.reads(r"(\d{1,3}):([0-5]\d):([0-5]\d)(?![:\d])" + _HALF_DAY + "?")
def _time_with_seconds(found: Match, say: Numerals) -> str:
    hours, minutes, seconds = (int(part) for part in found.groups()[:3])
    if follows(found, _DURATION_CUE) or hours > 24:
        amounts = zip((hours, minutes, seconds), ("hour", "minute", "second"), strict=True)
        return " ".join(f"{say.cardinal(value)} {name}{'s' * (value != 1)}" for value, name in amounts if value)
    words = _clock(hours, minutes, found[4], say)
    return words + (f" and {say.cardinal(seconds)} second{'s' * (seconds != 1)}" if seconds else "")


@RULES.reads(r"(2[0-4]|[01]?\d):([0-5]\d)(?![:\d])" + _HALF_DAY + "?")
@RULES.reads(r"(1[0-2]|0?[1-9])(?:\.([0-5]\d))?" + _HALF_DAY)
def _time(found: Match, say: Numerals) -> str | None:
    if not found[3] and signs.is_score(found) and not follows(found, " (?:at|by) "):
        return None
    if found[0] == "0:00":  # more often the start of a recording than midnight
        return "zero"
    return _clock(int(found[1]), int(found[2] or 0), found[3], say) + keep_final_stop(found)


def _clock(hours: int, minutes: int, half_day: str | None, say: Numerals) -> str:
    if half_day:
        return " ".join(filter(None, (say.cardinal(hours), _pair(minutes, say), f"{half_day.upper()}M")))
    if minutes:
        return f"{say.cardinal(hours)} {_pair(minutes, say)}"
    return "midnight" if hours % 24 == 0 else say.cardinal(hours) + (" o'clock" if hours <= 12 else " hundred")
