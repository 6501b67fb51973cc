"""English dates, times, abbreviations, numbers, money, measures and codes."""

import re

from cosyvoice.text import rules
from cosyvoice.text.language import MONTHS, SHORT_MONTHS
from cosyvoice.text.rules import NUMBER, UNIT, WORD_END, WORD_START, Match, Numerals, any_of, follows, precedes

RULES = rules.Rules(rules.ADDRESS_RULES)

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
    return date + " at" * bool(found[5]) if date and not rules.holds_minus(found) else None


@RULES.reads(r"(\d\d?)([-/.])(\d\d?)\2([12]\d{3}|(?<=/)\d\d)(?![./]?\d)")
def _year_last_date(found: Match, say: Numerals) -> str | None:
    if rules.holds_minus(found):
        return None
    month, day = int(found[1]), int(found[3])
    if month > 12 or (found[2] == "." and day <= 12):
        month, day = day, month
    return _date(found[4], month, day, say)


@RULES.reads(r"(1[0-2]|0?[1-9])/(" + _DAY + r")(?![/\d])")
def _month_and_day(found: Match, say: Numerals) -> str | None:
    return f"{MONTHS[int(found[1]) - 1]} {say.ordinal(int(found[2]))}" if rules.month_and_day(found) else None


@RULES.reads(rf"({_DAY})(?:st|nd|rd|th)?(?: of)? ({MONTH})(?:\.(?= \d))?")
def _day_before_month(found: Match, say: Numerals) -> str | None:
    if follows(found, rf"{MONTH}\.? "):
        return None
    return f"{'' if follows(found, '[Tt]he ') else 'the '}{say.ordinal(int(found[1]))} of {_month(found[2])}"


@RULES.reads(rf"({_DAY})(?: ?[-–] ?({_DAY}))?{WORD_END}(?![.,:]\d| ?{UNIT}{WORD_END})")
def _day_after_month(found: Match, say: Numerals) -> str | None:
    days = " to ".join(say.ordinal(int(day)) for day in found.groups() if day)
    return days if follows(found, rf"\b{MONTH}\.? ") else None


@RULES.reads(rf"(?!1000)(?:(1\d|20)|{WORD_START}['’])?(\d0)['’]?s{WORD_END}")
def _decade(found: Match, say: Numerals) -> str | None:
    cue = r"(?i:\b(?:the|his|her|their|my|your|our|early|mid|late|low(?:er)?|upper|high|\d+0s(?:,| and| or| to)?)[ -])"
    is_bare = found[0][0].isdigit() and not found[1]
    is_usual = found[2] in ("70", "80", "90") and not follows(found, r"\b(?:wait\w*|took|takes|in|after|for|every|of) ")
    if is_bare and not (is_usual or follows(found, cue) or precedes(found, " (?:music|hit|song|movie|style|band|kid)")):
        return None
    return plural(year(int((found[1] or "") + found[2]), say))


@RULES.reads(r"(1\d{3}|20\d\d) ?[-–—/] ?(1\d{3}|20\d\d|\d\d)(?![-\d])")
def _years(found: Match, say: Numerals) -> str | None:
    is_document = len(found[2]) == 2 and follows(found, rules.DOCUMENT)
    is_other = is_document or precedes(found, rf"/[A-Z]| ?{UNIT}{WORD_END}| [a-z]+[^s ']s\b(?<!was)")
    if is_other or rules.holds_minus(found) or int(found[1][-len(found[2]) :]) >= int(found[2]):
        return None
    return f"{year(int(found[1]), say)} to {year(int(found[2]), say)}"


@RULES.reads(r"(\d{1,3}):([0-5]\d):([0-5]\d)(?!:?\d)" + _HALF_DAY + "?")
def _time_with_seconds(found: Match, say: Numerals) -> str:
    hours, minutes, seconds = (int(part) for part in found.groups()[:3])
    if follows(found, _DURATION_CUE) or hours > 24:
        amounts = zip((hours, minutes, seconds), ("hour", "minute", "second"), strict=True)
        return " ".join(f"{say.cardinal(value)} {name}{'s' * (value != 1)}" for value, name in amounts if value)
    words = _clock(hours, minutes, found[4], say)
    return words + (f" and {say.cardinal(seconds)} second{'s' * (seconds != 1)}" if seconds else "")


@RULES.reads(r"(2[0-4]|[01]?\d):([0-5]\d)(?!:?\d)" + _HALF_DAY + "?")
@RULES.reads(r"(1[0-2]|0?[1-9])(?:[.;]?([0-5]\d))?" + _HALF_DAY)
def _time(found: Match, say: Numerals) -> str | None:
    if not found[3] and rules.is_score(found) and not follows(found, " (?:at|by) "):
        return None
    if not found[3] and rules.is_elapsed(found):
        return f"{say.number(found[1])} {_pair(int(found[2]), say) or 'oh oh'}"
    return _clock(int(found[1]), int(found[2] or 0), found[3], say) + keep_final_stop(found)


def _clock(hours: int, minutes: int, half_day: str | None, say: Numerals) -> str:
    if half_day:
        return " ".join(filter(None, (say.cardinal(hours), _pair(minutes, say), f"{half_day.upper()}M")))
    if minutes:
        return f"{say.cardinal(hours)} {_pair(minutes, say)}"
    return "midnight" if hours % 24 == 0 else say.cardinal(hours) + (" o'clock" if hours <= 12 else " hundred")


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


@RULES.reads(rf"{WORD_START}(?<!\.)({any_of(_BEFORE_NUMBER)})\.(?= ?\d)")
def _label(found: Match, say: Numerals) -> str | None:
    is_count = precedes(found, r" \d+(?: (?:more|of|people|[a-z]{2,}[^s ]s)\b|%)")
    return None if found[1] == "No" and follows(found, r"^\W*") and is_count else _BEFORE_NUMBER[found[1]]


@RULES.reads(rf"{WORD_START}({any_of(_ANYWHERE)}){WORD_END}")
@RULES.reads(rf"{WORD_START}({any_of(_BEFORE_NAME)})\.(?= ?[A-Z]| and Mrs)")
@RULES.reads(rf"{WORD_START}({any_of(SHORT_MONTHS)})\.?(?= \d)")
def _abbreviation(found: Match, say: Numerals) -> str:
    return (_ANYWHERE.get(found[1]) or _BEFORE_NAME.get(found[1]) or _month(found[1])) + keep_final_stop(found)


@RULES.reads(rf"{WORD_START}(?=[IVX]{{2}})X{{0,3}}(?:IX|IV|V?I{{0,3}}){WORD_END}")
def _roman_numeral(found: Match, say: Numerals) -> str | None:
    values = [_ROMAN_VALUES[letter] for letter in found[0]]
    value = sum(-this if this < after else this for this, after in zip(values, [*values[1:], 0], strict=True))
    if follows(found, _MONARCH):
        return f"the {say.ordinal(value)}"
    return say.cardinal(value) if follows(found, _NUMBERED) else None


_SCALES = _table("k thousand, m million, mm million, mn million, mil million, b billion, bn billion, t trillion")
_SCALE = rf"(?:(?:[ -]?(?i:thousand|[mb]illion|trillion|[mb]n|mil)| ?(?:[KMB]|MM)(?![&-])|[kmbT]|mm){WORD_END})"
_SUBUNITS = {"dollar": ("cent", "cents"), "euro": ("cent", "cents"), "pound": ("penny", "pence")}
_PER_WHAT = {"mo": "month", "wk": "week"} | {name: name for name in ("hour", "day", "night", "week", "month", "year")}
_PER_WHAT |= {name: name for name in ("share", "person", "user", "unit", "item", "ticket", "ounce", "barrel")}
_LINK = r"(?:\W{1,3}(?:is|was|are|number|no|to|at|in|with|on|us|me|reads)\b)*\W{1,3}"
_CODE_CUE = (
    r"(?i:\b(?:code|pin|otp|passcode|password|zip|postcode|id|account|card|ending|serial|tracking|reference|extension"
    r"|ext|text \w+|phone|telephone|tel|fax|mobile|(?:dial|call)(?:l?ed|l?ing)?|isbn|cvv|confirmation|hotline|helpline"
    r"|(?:y?our|my|their|his|her)(?: (?!lucky|fav)\w+){0,2} number|(?:reach|contact) (?:us|them|me)"
    rf"|(?:order|ticket|invoice|booking|case|member|policy|flight)(?=\W+(?:number|no)\b| ?#)){_LINK})"
)
_PAIRS_CUE = r"(?i:\b(?:room|flight|suite|route|highway|apartment|apt|gate|bus|boeing|[rg]tx)(?: number| is)*\.? )"
_YEAR_CUE = (
    r"(?i:\b(?:in|since|until|till|year|fiscal|born|circa|early|late|mid|during|AD|spring|summer|fall|winter)[ -])"
    rf"|{MONTH}\.?(?: \d\d?(?:st|nd|rd|th)?)?,? "
)
# A plural follows, so the number counts something.
_COUNTED = r" (?!(?:was|has|his|its|this|does|plus|thus)\b)(?:[a-z]+[^su' ]s|people|men|women|children|feet)\b"
# A noun or an adjective follows.
_NOUN = (
    r" (?!(?:an?|the|and|n?or|but|as|at|by|for|from|in|of|off|on|per|to|with|if|that|which|when|is|are|was|were|has|had"
    r"|have|will|would|can|you|he|she|it|we|they|each|back|more|less|plus|paid|spent|left|due|[a-z]{2,}ed)\b)[a-z]"
)
_AMOUNT_CUE = (
    r"(?i:\b(?:price|total|population|score|count|answer|sum|balance|amount|order)(?: is| was| of|:)?"
    r"|\b(?:revenue|sales|profit|budget|area|volume|product|result|number)(?: is| was| were|:)|\b(?:reached|holds)"
    r"|\b(?:costs?|pay|paid|owe|equals|about|over|than|only|scored|(?:subtract|add)(?:ing)?|minus|plus|equal)"
    r"|(?<!id)(?<!port)(?<!year)=|[+×]) ?"
)
_AMOUNT_TOPIC = (
    r"(?i:\b(?:price|total|population|sum|balance|amount|revenue|sales|profit|income|salary|budget|area|volume|size|length"
    r"|value|result|answer|average|limit|max\w*|difference|cost|asset|number of|square|divi\w+|multipl\w+)s?\b)"
)
_UNIT_NAME = any_of(unit.many for unit in rules.UNITS.values())
_MEASURED = rf" (?:people|men|women|children|square|cubic|days|dollars|times|steps|words|{_UNIT_NAME})\b"
# A letter that touches a number is a unit only after the first of these, or before the second.
_LETTER_CUES = {
    "m": (
        "ran|run|sw[aiu]m|walk|depth|height|length|width|altitude|within|by",
        "long|tall|high|wide|deep|away|above|below|from|apart|of [a-z]+[^s ]|race|sprint|freestyle|relay|by|[x×*]",
    ),
    "s": ("wait|took|take|in|after|for|every|timeout|within|last|under|than|rest|hold", "ago|later|delay|timeout|each"),
    **dict.fromkeys("LVW", ("hold|capacity|contain|add|draw|use|rated|power|output|at|to|is", "[a-z]{2,}|[A-Z]{2,}|/")),
    "t": ("weigh|load|carr", "of|truck"),
}


def _per(written: str | None) -> str:
    return f" per {_PER_WHAT.get(written) or rules.UNITS[written].one}" if written else ""


def _scaled(amount: str, scale: str | None, say: Numerals) -> str:
    scale = (scale or "").strip(" -")
    return f"{say.number(amount)} {_SCALES.get(scale.lower(), scale)}".strip()


def _is_attribute(found: Match) -> bool:
    """Whether an amount describes the noun after it, and so is singular: a five dollar bill."""
    determiner = r"(?i:\b(?:an?|the|y?our|my|their|his|its|this|another)|(?<!\bit)(?<!that)(?<!here)'s)"
    return bool(follows(found, rf"{determiner}(?: new| extra| additional| flat)? ") and precedes(found, _NOUN))


_PER = rf"(?:/({UNIT}|{'|'.join(_PER_WHAT)}){WORD_END})?"
_UNIT_END = rf"{WORD_END}(?![-'’&][A-Za-z])"


@RULES.reads(r"(?:\+\d{1,3}[ .-]?|1[ .-])?(?:\(\d{2,4}\) ?\d{3,4}[ .-]?\d{4}|\d{3}([ .-])\d{3,4}\1\d{4})(?![\d-])")
@RULES.reads(r"1-8\d\d(?=-[A-Z]{3})|\+\d{1,3}(?:[ -]\d{1,8}){2,5}(?!\d)|\+\d{8,15}|0\d{2,4}(?:[ -]\d{3,6}){1,2}(?!\d)")
@RULES.reads(
    r"1[38]00 \d{2,3} \d{3,4}(?!\d)|"
    r"\d{4}(?: \d{4}){3}(?!\d)|\d+(?:-\d+){3,}|\d{3,}-\d+-\d+|\d{5}-\d{4}(?!\d)|\d{3}(?:-(?!\d\d00)| (?=0))\d{4}(?!\d)"
)
def _digit_groups(found: Match, say: Numerals) -> str | None:
    if rules.holds_minus(found) or (len(found[0]) == 8 and precedes(found, rf"{_MEASURED}| ?{UNIT}{WORD_END}")):
        return None
    return "plus " * found[0].startswith("+") + ", ".join(map(say.digits, re.findall(r"\d+", found[0])))


@RULES.reads(r"(?:\d{3,}|\d\d?(?= \d{2,} \d\d))(?:[ -]\d{2,})*(?![.,]?\d)")
def _code(found: Match, say: Numerals) -> str | None:
    if precedes(found, rf"{_COUNTED}| ?{UNIT}{WORD_END}") and len(found[0]) < 5:
        return None
    is_cued = follows(found, _CODE_CUE) and not follows(found, r"(?<!ending) in ")
    thing = r"(?i:\b(?:order|ticket|invoice|voucher|coupon|reservation|booking|transaction|user|case|parcel)) |#"
    is_order = len(found[0]) > 4 and follows(found, thing) and found[0][-2:] != "00"
    is_named = precedes(found, r" is your (?i:code|pin|otp|passcode|verification|security|login|one-time)| card\b")
    return _digit_groups(found, say) if is_cued or is_order or is_named else None


_PRICE = rf"(?:{WORD_START}|(?=\W))({rules.CURRENCY}) ?({NUMBER}|\.\d+)({_SCALE})?"
_SAID_AGAIN = r"(?: (?:dollars|USD|euros|pounds|rupees|yen|yuan|RMB)\b)?"


@RULES.reads(rf"{_PRICE} ?([-–]|to|and) ?(?:\1)?({NUMBER})({_SCALE})?{_PER}{_SAID_AGAIN}")
def _price_range(found: Match, say: Numerals) -> str | None:
    _, low, scale, joint, high, high_scale, per = found.groups()
    shares_scale = high_scale and not scale  # between $2 and $3 million
    if not (shares_scale if joint.isalpha() else rules.dash_at(found, 4) == "to"):
        return None
    amounts = f"{_scaled(low, scale, say)} {'and' if joint == 'and' else 'to'} {_scaled(high, high_scale, say)}"
    return f"{amounts} {_currency(found).many}{_per(per)}"


def _currency(found: Match) -> rules.Name:
    return rules.CURRENCIES["RMB" if found[0].endswith(("yuan", "RMB")) else found[1]]  # ¥ is also the yen's sign


@RULES.reads(rf"{_PRICE}{_PER}{_SAID_AGAIN}")
def _money(found: Match, say: Numerals) -> str:
    _, amount, scale, per = found.groups()
    name = _currency(found)
    whole, _, decimals = amount.partition(".")
    subunit = _SUBUNITS.get(name.one.split()[-1])
    is_attribute = _is_attribute(found) or precedes(found, r" (?:bill|note|coin|fee|voucher|coupon|gift|loan|fine)s?\b")
    if scale or (decimals and (len(decimals) != 2 or not subunit)):
        return f"{_scaled(amount, scale, say)} {name.one if is_attribute else name.many}{_per(per)}"
    cents = int(decimals or 0)
    parts = []
    if whole.strip("0") or not cents:
        parts.append(f"{say.number(whole or '0')} {name.one if whole == '1' or is_attribute else name.many}")
    if cents and subunit:
        parts.append(f"{say.cardinal(cents)} {subunit[cents != 1 and not is_attribute]}")
    return " and ".join(parts) + _per(per)


RULES.replace(r"(?<=ersion )[vV](?=\d+\.\d)", "")
RULES.replace(rf"{WORD_START}[vV](?=\d+\.\d)", "version")


@RULES.reads(r"\d+(?:\.\d+)+")
def _version(found: Match, say: Numerals) -> str | None:
    cue = r"\b(?:[vV]|(?i:version|release|python|ios|macos|android|ubuntu|section|chapter|figure|table) )"
    return rules.version(found, say) if found[0].count(".") > 1 or follows(found, cue) else None


@RULES.reads(rf"(\d{{1,3}}(?:,\d{{3}}){{1,3}}|\d{{1,12}})(?i:st|nd|rd|th){WORD_END}")
def _ordinal(found: Match, say: Numerals) -> str | None:
    in_code = follows(found, r"\b[A-Za-z]{1,2}|\d[A-Za-z]+") and not follows(found, r"\b(?:on|my|of|to|in)")
    return None if in_code else say.ordinal(int(found[1].replace(",", "")))


@RULES.reads(r"(?:(\d{1,3})[ -])?([1-9]\d{0,2})([/⁄])([1-9]\d{0,3})(?![/\d]|\.\d)(?:(?:st|nd|rd|th)s?\b)?")
def _fraction(found: Match, say: Numerals) -> str | None:
    top, bottom = int(found[2]), int(found[4])
    is_rating = follows(found, r"(?i:scor\w+|rat\w+|got|gave it|give it|page|step)(?: of| is| it| this| a)*:? ")
    is_mark = (top == bottom == 5) or (1 < top <= bottom and bottom in (10, 100))  # "out of" suits a fraction too
    if found[0] in ("24/7", "50/50", "20/20", "9/11"):
        return f"{say.cardinal(top)} {say.cardinal(bottom)}"
    if not found[1] and (is_rating or (is_mark and not (rules.in_sum(found) or precedes(found, " of ")))):
        return f"{say.cardinal(top)} out of {say.cardinal(bottom)}"
    is_ratio = top > max(bottom, 31) and not (found[1] or rules.in_sum(found) or follows(found, r"[/=] ?|[A-Z]\w* ?"))
    is_unmixed = found[1] and (top >= bottom or rules.holds_minus(found))
    if is_unmixed or not (is_ratio or rules.is_fraction(found, top, bottom)):
        return None
    if is_ratio or (bottom > 100 and top > 1) or (bottom > 32 and bottom % 10 == 2):  # "seventy second" is a time
        return f"{say.number(found[1]) + ' and ' if found[1] else ''}{say.cardinal(top)} over {say.cardinal(bottom)}"
    part = {2: "half", 4: "quarter"}.get(bottom) or say.ordinal(bottom).removeprefix("one ")
    words = f"{say.cardinal(top)} {part}{'s' * (top != 1)}"
    return f"{say.number(found[1])} and {re.sub('^one (?=[hqt])', 'a ', words)}" if found[1] else words


@RULES.reads(r"(?<![A-Za-z])(\d)['′] ?(1[01]|\d)(?:\"|″|''|(?!\d))")
def _height(found: Match, say: Numerals) -> str:
    return f"{say.number(found[1])} foot {say.number(found[2])}"


@RULES.reads(r'(?<=\d)(?:″|"(?= [a-z]))')
def _inch_mark(found: Match, say: Numerals) -> str | None:
    last = found.string.rfind('"', 0, found.start())
    is_quotation = last >= 0 and not found.string[last - 1 : last].isdigit()
    return None if is_quotation or not follows(found, r"(?<!\d)\d\d?") else " inch"


@RULES.reads(rf"(\d{{1,7}}|1,000|10,000)['’]?s{WORD_END}")
def _plural(found: Match, say: Numerals) -> str | None:
    value = 1000 if found[1] == "000" else int(found[1].replace(",", ""))
    if (precedes(found, " of ") or "," in found[1] or value == 1000) and re.fullmatch("10+", str(value)):
        return say.cardinal(value).removeprefix("one ") + "s"
    is_plural = follows(found, r"(?i:\b(?:its|their|the|of|two|three|four|five|all|many|some|Boeing|\ds and) )")
    is_time = follows(found, r"(?i:timeout|delay|interval|time|duration) of ")
    if is_time or precedes(found, " (?:timeout|delay|mark|orbital)") or not (is_plural or precedes(found, r" and \ds")):
        return None
    return plural(year(value, say) if value < 10_000 else say.cardinal(value))


@RULES.reads(rf"({NUMBER})(?! % \d)( ?|-)(sq\.? ?ft|{UNIT}|{rules.CURRENCY}|in\.(?= [a-z])|in){_PER}{_UNIT_END}")
def _measure(found: Match, say: Numerals) -> str | None:
    amount, gap, symbol, per = found.groups()
    symbol = re.sub("[. ]", "", symbol)
    is_letter = len(symbol) == 1 and symbol.isalpha()
    if not rules.is_unit(found, symbol) or (is_letter and (gap == "-" or precedes(found, r"\.? [A-Z]\w+ " + STREET))):
        return None
    if symbol in _LETTER_CUES and not (per or (gap and symbol != "t")):
        before, after = _LETTER_CUES[symbol]
        if symbol == "m" and precedes(found, _COUNTED):
            return _scaled(amount, "m", say)
        is_cued = follows(found, rf"(?i:\b(?:{before})[a-z]{{0,3}}|[x×*]):?(?: of| is| about)? ?(?:[\d.]+s?-)?")
        if not (is_cued or precedes(found, rf" ?(?:{after})(?![a-z])") or (symbol != "m" and "." in amount)):
            return None
    if symbol == "in":
        is_length = found[3] == "in." or (follows(found, r"\d ?ft ") and re.fullmatch(r"1[01]|\d", amount))
        return f"{say.number(amount)} {'inch' if amount == '1' else 'inches'}" if is_length else None
    name = rules.UNITS.get(symbol) or rules.CURRENCIES[symbol]
    is_one = amount == "1" or gap == "-" or (follows(found, r"\b[Aa]n? ") and precedes(found, _NOUN))
    return f"{say.number(amount)} {name.one if is_one else name.many}{_per(per)}" + keep_final_stop(found)


@RULES.reads(rf"(?<= )({UNIT}|{rules.CURRENCY}){_PER}{_UNIT_END}(?! ?\d)")
def _unit_after_words(found: Match, say: Numerals) -> str | None:
    name = rules.UNITS.get(found[1]) or rules.CURRENCIES[found[1]]
    if follows(found, r"\d (?:thousand|million|billion|trillion) |\d \d+[/⁄]\d+ "):
        return name.many + _per(found[2])
    return name.one + _per(found[2]) if follows(found, r"\d[/⁄]\d+ ") else None


@RULES.reads(rf"({NUMBER})([kKMB]|bn){WORD_END}")
def _short_scale(found: Match, say: Numerals) -> str | None:
    is_shown = (found[2] == "bn" or precedes(found, _COUNTED)) and not follows(found, r"[A-Za-z]-")
    is_name = found[0] in ("4K", "8K", "4k", "401k", "3M") or not rules.is_unit(found, found[2])
    return _scaled(found[1], found[2], say) if is_shown and not is_name else None


@RULES.reads(rf"[1-9]\d{{0,2}}(?: \d{{3}})* 000(?: \d{{3}})*(?!\d)|{NUMBER}|{WORD_START}(?<!\.)\.\d+")
def _number(found: Match, say: Numerals) -> str:
    written = found[0]
    if not written.isdigit():
        return say.number(written.replace(" ", ""))
    size = len(written)
    in_name = follows(found, r"[A-Za-z](?<!\dx)|[A-Z]-|\b[HVX]\.|[A-Za-z]_") or precedes(found, r"[A-Za-wyz]")
    listed = rules.whole_list(found) if size > 2 else found
    is_amount = _is_amount(listed) or precedes(listed, _COUNTED)
    may_be_amount = size > 3 and bool(follows(listed, rf"{_AMOUNT_TOPIC}[^,;]*" if size < 10 else r"\bsum of .{,20}"))
    is_compound = size < 3 and follows(found, r"(?<!\w)[\dCHNOPS]*") and precedes(found, r"[\dCHNOPS]*\b")  # C6H12O6
    is_serial = not is_compound and (follows(found, r"\d[A-Z]+") or precedes(found, r"[A-Z]+\d|(?:[a-f]+\d+){2}"))
    is_tail = size > 2 and follows(found, r"[A-Za-z]_|\d[a-f]+|:\d\d\.") and not 1990 < int(written[:5]) < 2040
    is_serial = is_serial or (follows(found, r"\b[A-Za-z]{2}") and precedes(found, r"[A-Za-z]{2}\b"))  # a postcode
    is_padded = re.match(r"0\d", written) or (in_name and re.fullmatch(r"[13-9]00[1-9]|\d{5,}", written))
    if is_padded or is_serial or is_tail or (not is_amount and rules.is_code(listed, may_be_amount)):
        return say.digits(written)
    if size in (3, 4):
        name = r"\b[A-Z]{2,} |[\w,] [A-Z][a-z]+ |\b[A-Za-z]\." + r"|\b[A-Z][\w-]{2,} " * (written == "101")
        is_place = follows(found, r"\bat |(?:address|location) is ") and precedes(found, " [A-Z][a-z]")
        is_named = is_place or follows(found, name) or precedes(found, r"\([a-z]\)")
        is_label = is_named and not (is_amount or written.endswith("00") or precedes(found, " [a-z]*illion"))
        is_house = precedes(found, rf"[A-Z]? (?:[A-Z\d][\w.]* ){{1,2}}{STREET}| [a-z]{{5,}} (?:street|road)\b")
        if is_house or is_label or (in_name and not rules.in_sum(found)) or follows(found, _PAIRS_CUE):
            return year(int(written), say)
        is_unsure = not (is_amount or precedes(listed, _NOUN)) and rules.is_code(listed, may_be_amount, 4)
        return _year(found, say) or (year(int(written), say) if is_unsure else say.number(written))  # pairs suit both
    return say.number(written)


def _is_amount(found: Match) -> bool:
    is_term = precedes(found, rf" ?[=+*×÷−]| ?[-/] ?{NUMBER} ?=| (?:divided|multiplied) by")
    is_term = is_term or follows(found, r"[\d)] ?[*÷−] ?")
    return bool(is_term or follows(found, _AMOUNT_CUE) or precedes(found, _MEASURED))


def _year(found: Match, say: Numerals) -> str | None:
    value = int(found[0])
    if not 1000 <= value < 2100:
        return None
    if follows(found, _YEAR_CUE) or precedes(found, r" (?:AD|BC|CE|BCE)\b"):
        return year(value, say) if not precedes(found, _MEASURED) or value >= 1800 else None
    if _is_amount(found):
        return None
    if value % 50 and follows(found, r"\b(?:[A-Z]\w+ of|(?i:after|before|by|from|around|between)|\d{4} (?:and|to)) "):
        return year(value, say) if follows(found, "of ") or not precedes(found, _COUNTED) else None
    is_named = follows(found, r"\b(?:[Tt]he|[Aa]n?|y?our|their|his|her|its|of|[A-Z]\w+(?:'s)?),? |\(")
    if value < 1400 or (precedes(found, rf"{_COUNTED}|-\d{{3}}") and not follows(found, "[Tt]he ")):
        return None
    if is_named or not (precedes(found, _NOUN) or (value < 1900 and follows(found, r"\w,? "))):
        return year(value, say)
    high, low = divmod(value, 100)  # these wordings are right for both a year and an amount
    return None if high == 20 else f"{say.cardinal(high)} hundred" + f" and {say.cardinal(low)}" * bool(low)


RULES.replace(r"(?<=\d)x(?= (?:[a-z]+er|more|less|as|the|an?|per|daily|weekly|zoom|speed\w*|increase)\b)", " times ")
RULES.include(rules.SIGN_RULES)
RULES.replace(r"#(?= ?\d| of | is )|(?<=[Rr]ef)#", " number ")
RULES.replace(r"(?<=\b[A-G])#", " sharp ")
RULES.replace(r"#", " hash ")
RULES.replace(rf"(?<![\w)|])\|(?={rules.ABSOLUTE}\|)", " the absolute value of ")
RULES.replace(r"\|", " ", after=rf"(?<![\w)|])\|{rules.ABSOLUTE}")
RULES.replace(r"&&?", " and ")
RULES.replace(r"@", " at ")
RULES.replace(r"%", " percent")
RULES.replace(r"°", " degrees ")
RULES.replace(r"§", " section ")
RULES.replace(r"\\(?=\w)", " backslash ")
RULES.replace(r"(?<=[\w)])\^(?=[-(\w])", " to the power of ")
