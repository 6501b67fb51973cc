"""Chinese numbers, dates, times, money, measures, codes and signs."""

import re

from cosyvoice.text import addresses
from cosyvoice.text.numerals import Numerals
from cosyvoice.text.rule import NUMBER, WORD_END, WORD_START, Match, Rules, follows, precedes
from cosyvoice.text.tags import ANY_STAND_IN
from cosyvoice.text.units import CURRENCIES, CURRENCY, UNIT, UNITS

RULES = Rules(addresses.RULES)

_GAP = f"[ {ANY_STAND_IN}]*"
# After these, 2 is 两.
_MEASURE_WORD = (
    r"(?:[个個位名只隻条條张張本件次天周週岁歲人辆輛台臺部家种種双雙对對份杯瓶碗块塊元毛角斤吨噸米克升倍遍场場趟首篇页頁封"
    r"间間座栋棟把根支枝颗顆粒片套箱包袋盒匹头頭棵朵门項项道节節段句点點秒组組批艘架枚笔筆款类類轮輪圈步口声勺票亩"
    r"百千万萬亿億]|年(?![级級])|分|小[时時]|公[里斤顷]|[厘毫]米|毫[升克]|平方|立方|星期|[美欧日港]元|英[里镑寸尺])"
)
_COUNTED = rf"{_GAP}(?:[多余餘]|{_MEASURE_WORD}|{UNIT}{WORD_END})"
_CODE_CUE = (
    r"(?:[验驗][证證]?[码碼]|[密代编編条條件号號餐货态误认][码碼]|[编編单單账帳賬卡学學工型证證尾序列机機班牌间間房区]号|號碼"
    r"|[电電][话話]|手[机機]|[热熱][线線]|[传傳]真|[拨撥]打?|致电|分机|[邮郵][编編]|身份[证證]|QQ|ID|PIN|客服|报警)"
    r"[号码碼是为為:： \"“【]*(?:\d+[或和、])*"
)
_CODE_NAME = (
    r" ?(?:室|房[间間]|号房|路公交|[热熱][线線]|次(?:列[车車]|航班)|急救|报警|[错錯][误誤]|[是为][您你]的[验驗])"
)
_SCORE_CUE = r"(?:比分|比例|比率|比例尺|配比|[战戰]成|打成|[总總]分|以)[是为為:： ]*"
_RESULT = (
    r" ?(?:的比|[战戰][胜勝平]|[获獲险大小完]?[胜勝]|[击擊][败敗]|不[敌敵]|[领領]先|落后"
    r"|[赢贏输輸]|[惜告]?负于?|[逼打]平)"
)
# Hotlines, shopping days and school lists, which are names unless something is counted.
_NAMES = frozenset({"618", "985", "211", "996", "10086", "10010", "12306", "12315"})
_SCALE = r"(?:[万萬]?[亿億]|[千百]?[万萬]|千)"
_RANGE = r" ?[-~–—] ?"


def _code(written: str, say: Numerals) -> str:
    """1 is 幺 in a string of digits, where 一 would be misheard as 七."""
    return say.digits(written).replace("一", "幺")


def _count(written: str, say: Numerals) -> str:
    return "两" if written == "2" else say.number(written)


def _minutes(written: str, name: str, say: Numerals) -> str:
    return "零" * (0 < int(written) < 10) + say.number(written) + name


@RULES.reads(r"([12]\d{3})([-/.])(1[0-2]|0?[1-9])\2(3[01]|[12]\d|0?[1-9])(?!\.?\d)[日号]?")
def _date(found: Match, say: Numerals) -> str:
    return f"{say.digits(found[1])}年{say.number(found[3])}月{say.number(found[4])}日"


@RULES.reads(r"((?:19|20)\d\d)[-/](1[0-2]|0?[1-9])(?![-/\d])月?")
def _year_and_month(found: Match, say: Numerals) -> str:
    return f"{say.digits(found[1])}年{say.number(found[2])}月"


@RULES.reads(rf"\d{{4}}(?={_GAP}(?:(?:[-~–—/到至] ?\d{{4}} ?)?(?:[学财]?年|[届屆级級款版]|[赛賽]季)))")
def _year(found: Match, say: Numerals) -> str | None:
    is_duration = follows(
        found, r"(?:(?<!到)了|[约約近达達]|已有|超过|超過|历时|距今|[历歷]经|上下|长达|具有|拥有|有着?) ?"
    ) or precedes(found, r" ?年(?:的[历歷]史|[历歷]史|之久|多|的?文明)")
    is_round = found[0].endswith("00")
    if (is_round and (is_duration or precedes(found, " ?年前"))) or not 1000 <= int(found[0]) < 2200:
        return None
    return say.digits(found[0])


@RULES.reads(r"(?:19|20)\d\d(?=[-~–—](?:19|20)\d\d(?!\d))|(?<=(?:19|20)\d\d[-~–—])(?:19|20)\d\d(?!\d)")
def _year_in_range(found: Match, say: Numerals) -> str | None:
    return None if precedes(found, rf"(?:.\d{{4}})?{_COUNTED}") else say.digits(found[0])


@RULES.reads(r"\d[05](?= ?[后後](?![的面来]?\d))|0\d(?=年)|[6-9]\d(?=年\d\d?月)")
def _generation(found: Match, say: Numerals) -> str:
    return say.digits(found[0])


@RULES.reads(r"(2[0-4]|[01]?\d):([0-5]\d)(?::([0-5]\d))?(?![:\d])分?(?: ?([AaPp])[Mm]\b)?")
def _time(found: Match, say: Numerals) -> str | None:
    if follows(found, _SCORE_CUE) or precedes(found, _RESULT):
        return None
    hours, minutes, seconds, half_day = found.groups()
    words = {"a": "上午", "p": "下午", "": ""}[(half_day or "").lower()] + _count(str(int(hours)), say) + "点"
    if int(minutes) or int(seconds or 0):
        words += _minutes(minutes, "分", say)
    return words + (_minutes(seconds, "秒", say) if int(seconds or 0) else "")


@RULES.reads(r"(?:\+86[ -]?)?1[3-9]\d[ -]?\d{4}[ -]?\d{4}(?!\d)|\+\d{1,3}(?:[ -]\d{2,8}){2,4}(?!\d)")
@RULES.reads(
    r"(?:0\d{2,3}[- ]|[(（]0\d{2,3}[)）] ?)\d{3,4}[- ]?\d{4}(?:-\d+)?|\d{3,}(?:-\d{3,}){2,}|\d{4}(?: \d{4}){2,}"
)
def _telephone(found: Match, say: Numerals) -> str | None:
    if found[0].isdigit() and precedes(found, r"[元人]"):
        return None
    return "加" * found[0].startswith("+") + "，".join(_code(group, say) for group in re.findall(r"\d+", found[0]))


@RULES.reads(r"(?:\d+(?:-\d+){2,}|\d{3,}(?:[- ]\d{3,})*)(?![.,]?\d)")
def _cued_code(found: Match, say: Numerals) -> str | None:
    is_cued = follows(found, _CODE_CUE) and not precedes(found, _COUNTED)
    is_named = precedes(found, _CODE_NAME)
    return _telephone(found, say) if is_cued or is_named else None


@RULES.reads(r"\d+(?:\.\d+){2,}")
def _version(found: Match, say: Numerals) -> str:
    return "点".join(say.digits(part) if part[0] == "0" else say.number(part) for part in found[0].split("."))


@RULES.reads(
    rf"(?:{WORD_START}|(?=\W))({CURRENCY}) ?({NUMBER})(?:{_RANGE}(?:\1)?({NUMBER}))? ?({_SCALE})?(?:[美欧日]?元)?"
)
def _money(found: Match, say: Numerals) -> str:
    amounts = (re.sub(r"\.0*$|(?<=\.\d)0$", "", amount) for amount in found.groups()[1:3] if amount)
    return "到".join(_count(amount, say) for amount in amounts) + (found[4] or "") + CURRENCIES[found[1]].zh


@RULES.reads(rf"(-(?<![\dA-Za-z%]-))?({NUMBER})(?:{_RANGE}({NUMBER}))? ?([%‰])")
def _percentage(found: Match, say: Numerals) -> str:
    prefix = "百分之" if found[4] == "%" else "千分之"
    amounts = (prefix + ("百" if amount == "100" else say.number(amount)) for amount in found.groups()[1:3] if amount)
    return "负" * bool(found[1]) + "到".join(amounts).replace("百分之百", "百分之一百" if found[3] else "百分之百")


@RULES.reads(r"(\d{1,4})[/⁄](\d{1,5})(?![/\d]|\.\d)( ?mmHg)?")
def _fraction(found: Match, say: Numerals) -> str | None:
    if found[0] in ("7/24", "24/7") or found[3]:
        return f"{say.number(found[1])}，{say.number(found[2])}{UNITS['mmHg'].zh if found[3] else ''}"
    return f"{say.number(found[2])}分之{say.number(found[1])}"


@RULES.reads(rf"({NUMBER}) ?({UNIT}|{CURRENCY})(?:/({UNIT}))?{WORD_END}")
def _measure(found: Match, say: Numerals) -> str | None:
    amount, symbol, per = found.groups()
    if follows(found, "[A-Za-z]") or (found[0] in ("4g", "5g") and precedes(found, "[网網手信基时]")):
        return None
    name = UNITS.get(symbol) or CURRENCIES[symbol]
    return (
        (say.number(amount) if "°" in symbol else _count(amount, say)) + name.zh + (f"每{UNITS[per].zh}" if per else "")
    )


@RULES.reads(NUMBER)
def _number(found: Match, say: Numerals) -> str:
    written = found[0]
    if not written.isdigit():
        return say.number(written.removesuffix(".00") if precedes(found, " ?[元块]") else written)
    size = len(written)
    if size > 1 and written[0] == "0":
        if size == 2 and precedes(found, " ?[月日号號点點时時]"):
            return say.number(written)
        return say.digits(written) if size == 2 else _code(written, say)
    is_counted = precedes(found, _COUNTED)
    if written in _NAMES and not is_counted and precedes(found, "[大购高院工和、客热官网]"):
        return _code(written, say)
    in_name = follows(found, r"[A-Za-z]|[A-Z]-|[A-Z]{3} ") and not written.endswith("00")
    if (size > 2 and in_name and (follows(found, "[A-Z]") or not is_counted)) or (
        size > 8 and not is_counted and not written.endswith("000")
    ):
        return _code(written, say)
    if (
        written == "2"
        and precedes(found, rf"(?:[-~到至]\d+)?{_COUNTED}")
        and not follows(found, rf"(?:第|[A-Za-z]|星期|周|[:/]){_GAP}")
    ):
        return "两"
    return say.number(written)


@RULES.reads(rf"[-~–—](?= ?(?:{CURRENCY}|-)?\d)")
def _dash(found: Match, say: Numerals) -> str | None:
    if follows(found, r"\d ?") and precedes(found, rf" ?{NUMBER} ?(?:=|等于)"):
        return "减"
    if follows(found, r"[A-Za-z]\d*") and not follows(found, rf"\d ?{UNIT}"):
        return " "
    if follows(found, rf"\d ?(?:{UNIT}|[年月日号点时分岁元万度])? ?"):
        if follows(found, _SCORE_CUE + r"\d+") or precedes(found, r"\d+" + _RESULT):
            return "比"
        return "杠" if follows(found, r"\d-\d+") or precedes(found, r"\d+(?:-\d|室)") else "到"
    if found[0] == "~":
        return "约"
    if found[0] == "—" or precedes(found, " "):
        return None
    return "零下" if precedes(found, rf"{NUMBER} ?(?:[~到至] ?-?\d+ ?)?(?:°C|度|摄氏)") else "负"


for _pattern, _words in (
    (r"(?<=\d):(?=\d)|(?<=\d ):(?= \d)", "比"),
    (r"(?<=\d)x(?=\d)|(?<=\d )x(?= \d)|×", "乘"),
    (r"÷", "除以"),
    (r"\+/-|±", "正负"),
    (r"(?<=\d)\+|\+(?= ?\d)", "加"),
    (r"==?", "等于"),
    (r"≠", "不等于"),
    (r"≈", "约等于"),
    (r"≤|<=", "小于等于"),
    (r"≥|>=", "大于等于"),
    (r"<(?= ?-?\d)", "小于"),
    (r">(?= ?-?\d)", "大于"),
    (r"(?<=[元块次米里克转])/(?=[个人天日月年斤件次份晚秒分]|小时|平方|公斤)", "每"),
    (r"(?<=\d)/(?=\d)", "杠"),
    (r"²|\^2(?!\d)", "的平方"),
    (r"³|\^3(?!\d)", "的立方"),
    (r"°C", "摄氏度"),
    (r"[#_\\$~^<>]", " "),
):
    RULES.replace(_pattern, _words)
