"""Japanese numbers, dates, times, money, measures, codes and signs."""

import re

from cosyvoice.text import rules
from cosyvoice.text.rules import CURRENCY, NUMBER, UNIT, WORD_END, WORD_START, Match, Numerals, follows, precedes

RULES = rules.Rules(rules.ADDRESS_RULES, rules.DATE_RULES)

_CODE_CUE = r"(?:番号|コード|パスワード|電話|内線|〒|ID|PIN|TEL)[はがを:：、 「]*"


@RULES.reads(r"(2\d|[01]?\d):([0-5]\d)(?::([0-5]\d))?(?!:?\d)")
def _time(found: Match, say: Numerals) -> str | None:
    if rules.is_score(found):
        return None
    if follows(found, "(?:タイム|記録|所要時間|再生時間)[はが:： ]*"):
        names = ("時間", "分", "秒") if found[3] else ("分", "秒")
        return "".join(say.number(part) + name for part, name in zip(found.groups(), names, strict=False))
    rest = (say.number(part) + name for part, name in zip(found.groups()[1:], "分秒", strict=True) if int(part or 0))
    return (say.number(found[1]) if int(found[1]) else "零") + "時" + "".join(rest)


@RULES.reads(r"0\d{1,4}-\d{1,4}-\d{3,4}(?!\d)|\+\d{1,3}(?:[ -]\d{1,4}){2,4}(?!\d)|\d{3}-(?!\d\d00)\d{4}(?!\d)")
def _digit_groups(found: Match, say: Numerals) -> str:
    return "プラス" * found[0].startswith("+") + "の".join(map(say.digits, re.findall(r"\d+", found[0])))


@RULES.reads(r"\d{3,}(?:-\d+)*(?![.,]?\d|[円件人回個本台分年])")
def _code(found: Match, say: Numerals) -> str | None:
    is_emergency = found[0] in ("110", "119") and precedes(found, "番|に(?:電話|通報|かけ|連絡)")
    return _digit_groups(found, say) if is_emergency or follows(found, _CODE_CUE) else None


@RULES.reads(r"\d+(?:-\d+)+")
def _street_address(found: Match, say: Numerals) -> str | None:
    is_address = found[0].count("-") > 1 or follows(found, r"(?:丁目|[区町市])[^\d]{0,4}")
    return "の".join(map(say.number, found[0].split("-"))) if is_address and not rules.holds_minus(found) else None


@RULES.reads(rf"(?:{WORD_START}|(?=\W))({CURRENCY}) ?({NUMBER})([万億兆])?円?")
def _money(found: Match, say: Numerals) -> str:
    return say.number(found[2]) + (found[3] or "") + rules.CURRENCIES[found[1]].ja


@RULES.reads(rf"({NUMBER}) ?({UNIT}|{CURRENCY})(?:/({UNIT}))?{WORD_END}")
def _measure(found: Match, say: Numerals) -> str | None:
    amount, symbol, per = found.groups()
    if not rules.is_unit(found, symbol):
        return None
    words = say.number(amount) + (rules.UNITS.get(symbol) or rules.CURRENCIES[symbol]).ja
    if per in ("h", "s"):
        speed = "時速" if per == "h" else "秒速"
        if follows(found, "[時秒風]速[はが約]?"):
            return words
        return speed + words if symbol in ("km", "m") else f"{words}毎{speed[0]}"
    return words + (f"毎{rules.UNITS[per].ja}" if per else "")


@RULES.reads(NUMBER)
def _number(found: Match, say: Numerals) -> str:
    written = found[0]
    if written.isdigit():
        is_padded = len(written) > 1 and written[0] == "0" and not precedes(found, "[月日時分秒]")
        is_long = len(written) > 9 and not (written.endswith("000") or precedes(found, "[円人件回個]"))
        if is_padded or is_long or (len(written) > 2 and follows(found, r"\w_")):
            return say.digits(written)
        if not int(written) and precedes(found, "[時点度]"):
            return "零"
        if written.startswith("1") and len(written) == 4 and precedes(found, "[万億兆]"):
            return "一" + say.number(written)
    return say.number(written)


RULES.include(rules.SIGN_RULES)
RULES.replace("〒", "郵便番号")
RULES.replace("%", "パーセント")
