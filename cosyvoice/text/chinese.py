"""Chinese numbers, dates, times, money, measures, codes and signs."""

import re

from cosyvoice.text import rules
from cosyvoice.text.characters import FACTOR, HAN, STAND_IN
from cosyvoice.text.rules import CURRENCY, NUMBER, UNIT, WORD_END, Match, Numerals, follows, is_about, precedes

RULES = rules.Rules(rules.ADDRESS_RULES)

_GAP = f"[ {STAND_IN}]*"
# After these, 2 is 两.
_MEASURE_WORD = (
    r"(?:(?!人工)[个個位名只隻条條张張本件次天周週岁歲人辆輛台臺部家种種双雙对對份杯瓶碗块塊元毛角斤吨噸米克升倍遍场場趟首篇页頁封"
    r"间間座栋棟把根支枝颗顆粒片套箱包袋盒匹头頭棵朵门項项道节節段句点點秒组組批艘架枚笔筆款类類轮輪圈步口声勺票亩"
    r"行核例户字股起宗象像度晚夜百千万萬亿億]|年(?![级級])|分(?!别)|小[时時]|公[里斤顷分升]|[厘毫]米|毫[升克秒]|[微纳]秒|平方|立方|星期|[美欧日港][元币]|英[里镑寸尺])"
)
_COUNTED = rf"{_GAP}(?:[多余餘帕瓦伏焦赫]|{_MEASURE_WORD}|{UNIT}{WORD_END}|(?i:byte|bit|token|times))"
_CODE_CUE = (
    r"(?:[验驗][证證]?[码碼]|[密代编編条條件号號餐货态误认][码碼]|[编編单單账帳賬卡学學工型证證尾序列机機班牌间間房区]号|號碼"
    r"|[电電][话話]|手[机機]|[热熱][线線]|[传傳]真|[拨撥]打?|致电|分机|[邮郵][编編]|身份[证證]|QQ|ID|PIN|客服|报警|联系|咨询|打[给通]?"
    r"|发送(?:\w*[到至])?|回复|[火匪]警|公安|急救|呼?叫|座机|专线|端口|波音|空客|骁龙|麒麟|鲲鹏|天玑|诺基亚|代号|航班|车次"
    r"|[^记信符口]号(?=[是为:：])|房间(?=[(（])|[后後末尾前][\d三四五六八]位数?|CV[VN]2?|短信[到至]|换房|错误)"
    r"[号码碼是为為:： \"“【(（*]*(?:[\d-]+[或和、,，/])*"
)
_CODE_NAME = (
    r" ?(?:室|房[间間]|号房|路公交|[热熱专][线線]|次(?:列[车車]|航班)|急救|救护|报警|[错錯][误誤]|[是为][您你]的[验驗]"
    r"|\([a-z]\)|(?<!00)房(?![价费租贷产子])|[国省县]道|端口|(?:[打拨]个?)?电话|\.(?:S[HZ]|HK|BJ)|部队|条款|系列|显卡|(?<=[2468]0)[Pp]\b)"
)
# What is counted takes a measure word, so a number straight before a noun names it: 798艺术区, 985高校.
_NOUN = rf" ?(?![一的了就和与或及是也都还而则到至时后之以几号路楼层等加减来才呢吧啊吗在对比为中里内上下被])[{HAN}]"
_AMOUNT_CUE = r"(?:[共约約达有为為是了到价格费资薪花得第比过満满值数量口额=+×*÷−/]|票房|收入|等于|\d ?-|\B-$)[:： ]*"
_AMOUNT_AFTER = r" ?(?:[+*×÷=乘除增涨降跌Kk]|/(?![A-Z])|(?<!\d{10})[-~到至] ?\d|左右|以[上下内]|的价|相加|加起|为基)"
_DURATION_CUE = r"(?:成绩|用时|耗时|时长|片长|纪录|(?:世界|最[好佳快])记录|配速|全程|视频|跑[了出进]?)[是为為:： ]*"
_YEARS_LONG_CUE = r"(?:已有|超[过過]|历时|距今|[历歷]经|长达|[持延]续了?|过去的?|[每隔]|(?:寿命|[周衰]期)\D{0,2}) ?"
_MAYBE_LONG_CUE = r"(?:(?<!到)了|[约約近达達这]|上下|[具拥]?有着?) ?"
_YEAR_CUE = r"预[计期测]|截[至止]|相比|对应|公司|发布|给[予与]|[有展]望|[较自料从Xx×]|(?<![等当少多])于|2\d/"
_YEAR_EVENT = (
    r"/|[^年]*年 ?(?:公司|营收|净利|归母|业绩|[销产]量|EPS|PE|同比|半年[度报]|入[职学]|开[业始]|上市|成立|买的)"
)
_YEARS_LONG = (
    rf"[^年]*年(?:[内后前间之来里多以期如没都的一零还陈]|半(?!年)|左右|[^\w {HAN}]|$|.{{,3}}(?:历史|经验|[龄老权]))"
)
_AMOUNT_WORD = "人口|票房|收入|利润|资[产金]|成本|长度|大[小盘]|结果|答案|等于|超过"
_AMOUNT_TOPIC = f"[共约达价额数量值费薪率积和差乘除花卖售剩付扣欠贷充赔罚赚亏]|{_AMOUNT_WORD}"
# A lone letter has several meanings (W is 瓦 or 万, g is 克 or a gigabyte), and is understood if it stays a letter.
_LETTER_TOPICS = {
    "m": "(?<!时)[长宽高深厚距径走跑处远]|海拔|[面体]积|[×*]|(?<![.a-z])x",
    "g": "重(?![新装启])|[含盐糖油粉肉克斤奶果茶]|质量|蛋白|脂肪|碳水",
    "s": "[时秒等耗延迟隔每按停过后内快慢跑]|(?i:time)",
    "t": "[重载吨]|产[量能]",
    "W": "[功充电灯]",
    "L": "[水油奶瓶桶箱]|容[量积]|体积|排量|溶液",
}
_STORAGE_TOPIC = "[内显缓运闪]存|存储|[硬磁]盘|流量|带宽|网速|文件|像素"
# Hotlines, shopping days, status codes and school lists, which are names unless something is counted.
_NAMES = re.compile(r"618|985|211|996|315|360|798|40[34]|429|443|50[23]|100(?:10|86)|123(?!00)\d\d|955(?!00)\d\d")
_IN_NAME = (
    r"(?<!\d)[A-Za-z]|\d[A-Z]|[A-Z](?:-|\. ?)|[A-Za-z]\w-|[A-Z][A-Za-z/]+(?: |[- ]?\d+-)|\w[_@]|#"
    r"|(?:用户|[订工]单|试卷) ?"
)
_YEAR = r"(19\d\d|20\d\d)"
_AND = " ?[到至~和与、] ?"
_SCALE = r"(?:[万萬]?[亿億]|[千百]?[万萬]|千|(?:[KkMmB]|[mb]n|[mb]illion)(?![A-Za-z]))"
_RANGE = r" ?([-~–—]) ?"


def _code(written: str, say: Numerals) -> str:
    """1 is 幺 in a string of digits, where 一 would be misheard as 七."""
    return say.digits(written).replace("一", "幺")


def _count(written: str, say: Numerals) -> str:
    return "两" if written == "2" else say.number(written)


def _minutes(written: str, name: str, say: Numerals) -> str:
    return "零" * (0 < int(written) < 10) + say.number(written) + name


@RULES.reads(r"(1[5-9]\d\d|20\d\d) ?[-~–—/] ?(1[5-9]\d\d|2[01]\d\d|\d\d(?= ?(?:[赛賽]季|[学财]年|年)))(?![-/\d])")
@RULES.reads(r"(?<=[(（])(\d{3,4}) ?[-~–—] ?(\d{3,4})(?=年?[)）])")
def _years(found: Match, say: Numerals) -> str | None:
    is_counted = precedes(found, _COUNTED) and not precedes(found, " ?年")
    is_round = found[1][-1] == "0" and not (precedes(found, " ?年") or 1900 < int(found[2]) < 2100)
    if is_counted or is_round or rules.holds_minus(found) or int(found[1][-len(found[2]) :]) >= int(found[2]):
        return None
    return f"{say.digits(found[1])}到{say.digits(found[2])}"


RULES.include(rules.DATE_RULES)


@RULES.reads(r"((?:19|20)\d\d)\.(1[0-2]|0?[1-9])(?!\.?\d)")
def _dotted_month(found: Match, say: Numerals) -> str | None:
    is_amount = rules.in_sum(found) or precedes(found, _COUNTED) or follows(found, rf"{_AMOUNT_CUE}(?<!-)(?<!- )")
    return None if is_amount else f"{say.digits(found[1])}点{say.digits(found[2])}"  # right for an amount too


@RULES.reads(r"[1-9]\d{2,3}(?![.,]?\d)")
def _year(found: Match, say: Numerals) -> str | None:
    value = int(found[0])
    other = follows(found, rf"(?<!\d){_YEAR}年?{_AND}") or precedes(found, rf"{_AND}{_YEAR}(?!\d)")
    is_counted = precedes(found, rf"(?:{_AND}\d++)?(?! ?年){_COUNTED}")
    if other and 1900 < value < 2100 and (value % 50 or int(other[1]) % 50) and not is_counted:
        return say.digits(found[0])
    if not precedes(
        found, rf"{_GAP}(?:[到至] ?\d{{4}} ?|/[\d/]+)?(?:[学财]?年|(?<=(?:19|20)\d\d) ?[届屆级級款版]|[赛賽]季)"
    ):
        is_amount = follows(found, _AMOUNT_CUE) or precedes(found, rf"{_COUNTED}| ?[-+*×÷=/~到至]|x\d|左右|以[上下内]")
        is_named = precedes(found, " ?(?:[春夏秋冬新跨]|[上下]半|世界杯|奥运|[中高]考|[QH][1-4])")
        return say.digits(found[0]) if 1900 < value < 2100 and (is_named or (value % 50 and not is_amount)) else None
    is_dated = precedes(found, r"年(?:\d\d?月|[-—~至]\d{3,4}年)") or follows(found, r"\d{3}年[-—~至]|[建立生卒]于")
    if follows(found, "公元前? ?") or (value % 50 and (1900 < value < 2100 or (value < 1000 and is_dated))):
        return say.digits(found[0])
    is_duration = follows(found, _YEARS_LONG_CUE) or precedes(found, r" ?年(?:的?[历歷]史|之久|多|的?文明|一[遇次])")
    may_be_duration = follows(found, _MAYBE_LONG_CUE) or precedes(found, " ?年[前来里]")
    is_placed = is_dated or follows(found, "[在于到从自至] ?") or precedes(found, "年(?:左右|前后|代|[，,])")
    # A year is understood when it is read as a number, but a length of time is not when it is read in digits.
    is_round = (may_be_duration and not value % 100) or (value < 1800 and not value % 50 and not is_placed)
    return None if is_duration or is_round or not 1000 <= value < 2200 else say.digits(found[0])


@RULES.reads(
    r"(?<![加减乘除以上去到])\d[05](?= ?[后後](?![的面来]?\d))|0\d(?=年)|[1-9]{2}(?=折)|(?:19\d0|20[12]0)(?=s\b)"
)
@RULES.reads(r"(?<!了)[5-9]\d(?= ?年(?:生(?![活产涯命])|入[学伍职]|[春夏秋冬]|的时候|那))")
@RULES.reads(r"(?<=是)[6-9]\d(?=年的[，。啊])")
@RULES.reads(
    r"(?<![了第近约来])(?<![了第近约来] )(?<!来\d\d[-~])\d\d(?= ?财年| ?年的? ?(?:(?:\d+-)?"
    r"[\d一二三四五六七八九十]{1,2} ?月|[上下]半年|第?[1-4一二三四]季度|前三季|[QH][1-4]|全年|年?[底末]|年?初(?!心)"
    r"|年[报中]|[春夏秋冬][天季节]|元旦|国庆|同期|出生|(?:本科)?毕业|高考|第\d+周|有望))"
)
@RULES.reads(r"(?<![A-Za-z])[12]\d(?=[QH][1-4]\b|E\b)|(?:(?<=\b[1-4][QH])|(?<=FY))[12]\d(?!\d)")
def _short_year(found: Match, say: Numerals) -> str:
    return say.digits(found[0])


@RULES.reads(r"(?:1[5-9]|2[1-9]|(?<=1[6-9][-/~、])20|[89][1-9])(?=(?:[-/~、][02]\d)* ?年)")
def _recent_year(found: Match, say: Numerals) -> str | None:
    """A year leads into what happened in it, where a length of time ends its clause."""
    cue = _YEAR_CUE + "|^|[，。；：（(,是在我至]" * (found[0] != "15")
    is_cued = follows(found, rf"(?:{cue}) ?(?:(?:1[5-9]|2\d)[-/~、])*")
    is_year = is_cued or (precedes(found, _YEAR_EVENT) and not follows(found, r"[了第近约去来续] ?|\b1?\d-"))
    return say.digits(found[0]) if is_year and not precedes(found, _YEARS_LONG) else None


@RULES.reads(r"(\d{1,2}):([0-5]\d)(?::([0-5]\d))?(?!:?\d)")
def _duration(found: Match, say: Numerals) -> str | None:
    if not (follows(found, _DURATION_CUE) or (found[3] and int(found[1]) > 24)):
        return None
    names = ("小时", "分", "秒") if found[3] else ("分", "秒", "")
    return "".join(_count(str(int(part)), say) + name for part, name in zip(found.groups(), names, strict=True) if part)


@RULES.reads(r"(2[0-4]|[01]?\d):([0-5]\d)(?::([0-5]\d))?(?!:?\d)(?:分|点(?![击评菜餐单开]))?(?: ?([AaPp])[Mm]\b)?")
def _time(found: Match, say: Numerals) -> str | None:
    is_labelled = follows(found, f"(?:{rules.NUMBERED}|[QH]) ?") and re.match(r"\d:[1-5]\d(?![:点])", found[0])
    if is_labelled or precedes(found, r"(?:\.\d+)?[%元万亿]") or rules.is_score(found) or follows(found, rules.BOOK):
        return None
    if found[2] == "00" and follows(found, r"(?<!\d)\+|(?:UTC|GMT)-|\d\d:\d\d\+"):  # a time zone
        return _count(str(int(found[1])), say) + "小时"
    if rules.is_elapsed(found) and found[0][-1].isdigit():
        return "、".join((say.digits if part[0] == "0" else say.number)(part) for part in found[0].split(":"))
    hours, minutes, seconds, half_day = found.groups()
    words = {"a": "上午", "p": "下午", "": ""}[(half_day or "").lower()] + _count(str(int(hours)), say) + "点"
    if int(minutes) or int(seconds or 0):
        words += _minutes(minutes, "分", say)
    return words + (_minutes(seconds, "秒", say) if int(seconds or 0) else "")


@RULES.reads(r"(?:\+86[ -]?)?1[3-9]\d[ -]?\d{4}[ -]?\d{4}(?!\d)|\+\d{1,3}(?:[ -]\d{2,8}){2,4}(?!\d)")
@RULES.reads(r"(?:0\d{2,3}[- ]|[(（]0\d{2,3}[)）] ?|\(\d{3}\) ?(?=\d{3}-))\d{3,4}[- ]?\d{4}(?:-\d+)?")
@RULES.reads(r"\d{3,}(?:-\d{3,}){2,}|\d{4}(?: \d{4}){2,}|[48]00 ?(?!\d{3} ?0000)\d{3} ?\d{4}(?!\d)")
def _telephone(found: Match, say: Numerals) -> str | None:
    is_amount = precedes(found, r"[元人]") or follows(found, r"(?:[共达额值]|票房|收入|[^号]量)[到为是]?[:： ]*")
    if (found[0].isdigit() and is_amount) or rules.holds_minus(found):
        return None
    return "加" * found[0].startswith("+") + "，".join(_code(group, say) for group in re.findall(r"\d+", found[0]))


@RULES.reads(r"(?:\d+(?:-\d+){2,}|\d\d?-\d{4}|\d{3,}(?:[- ]\d{3,})*)(?![.,]?\d)")
def _cued_code(found: Match, say: Numerals) -> str | None:
    is_cued = follows(found, _CODE_CUE) and not precedes(found, _COUNTED)
    is_named = precedes(found, _CODE_NAME) and not follows(found, r"\d[x×*]")
    return _telephone(found, say) if is_cued or is_named else None


@RULES.reads(r"[1-9]\d{,2}([， ])\d{3}(\1\d{3})*(?:\.\d+)?(?!\d)")
def _parted_thousands(found: Match, say: Numerals) -> str | None:
    """A wide comma or a space also parts two numbers, but the second would not start with a zero."""
    is_cued = found[2] or precedes(found, " ?[万亿]") or (found.start(1) - found.start() < 3 and found[1] == "，")
    is_amount = is_cued and precedes(found, _COUNTED) and follows(found, f"[{HAN}](?<![第码号高重]) ?")
    is_padded = "，0" in found[0] or re.search(r" 0\d0", found[0])
    return say.number(found[0].replace(found[1], "")) if is_amount or is_padded else None


_PRICE = rf"(?:{rules.WORD_START}|(?=\W))({CURRENCY}) ?({NUMBER})"


@RULES.reads(rf"{_PRICE}()() ?({_SCALE})?(?:[美欧日]?元)?")
@RULES.reads(rf"{_PRICE}{_RANGE}(?:\1)?({NUMBER}) ?({_SCALE})?(?:[美欧日]?元)?")  # tried first
def _money(found: Match, say: Numerals) -> str | None:
    amounts = (re.sub(r"\.0*$|(?<=\.\d)0$", "", amount) for amount in (found[2], found[4]) if amount)
    if (found[3] and rules.dash_at(found, 3) != "to") or (found[0][:2] in ("$0", "$1") and follows(found, "[a-z]{3}")):
        return None
    return "到".join(_count(amount, say) for amount in amounts) + (found[5] or "") + rules.CURRENCIES[found[1]].zh


@RULES.reads(rf"({NUMBER})(?:{_RANGE}({NUMBER}))? ?([%‰])(?! ?\d+ ?=)")
def _percentage(found: Match, say: Numerals) -> str | None:
    if found[2] and rules.dash_at(found, 2) != "to":
        return None
    prefix = "百分之" if found[4] == "%" else "千分之"
    amounts = ["百"] if found[1] == "100" and not found[2] else map(say.number, filter(None, found.group(1, 3)))
    return prefix + f"到{prefix}".join(amounts)


@RULES.reads(rf"({NUMBER})([wWkK]){WORD_END}")
def _short_scale(found: Match, say: Numerals) -> str | None:
    counted = r" ?(?:[多元块人次条行色股]|[个字](?![字节])|[像象]素|[QT]PS)|的?(?:播放|粉|点赞|阅读|用户|存款|[年月]薪)"
    is_money = follows(found, r"(?:[薪奖]|工资|收入|预算|存款|粉丝|阅读|播放|转账|首付|[赚花价])[^，。]{0,12}")
    is_amount = is_money or precedes(found, rf"\+(?! ?\w)|亿|{counted}")
    if not is_amount or follows(found, "[A-Za-z]") or precedes(found, "的?(?:快充|功率|屏|显示|视频)"):
        return None
    return _count(found[1], say) + ("万" if found[2] in "wW" else "千" if len(found[1]) == 1 else "K")


@RULES.reads(rf"({NUMBER}) ?({UNIT}|{CURRENCY})(?:/({UNIT}))?{WORD_END}")
def _measure(found: Match, say: Numerals) -> str | None:
    amount, symbol, per = found.groups()
    if not rules.is_unit(found, symbol) or symbol == "%" or (symbol == "kw" and precedes(found, " ?[行条级数]")):
        return None
    topic = None if per or ("." in amount and symbol != "W") else _LETTER_TOPICS.get(symbol)
    if topic and (is_about(found, _STORAGE_TOPIC) or not is_about(found, topic)):
        return None
    name = (rules.UNITS.get(symbol) or rules.CURRENCIES[symbol]).zh + (f"每{rules.UNITS[per].zh}" if per else "")
    return (say.number(amount) if "°" in symbol else _count(amount, say)) + name


RULES.replace(rf"(?<=\b[BCOP])2(?=[BCOPG]{WORD_END})", " to ")  # as in B2B
RULES.replace(r"(?:24/7|7/24)(?![/.]?\d)", "七乘二十四")


def _is_name(found: Match, digits: str) -> bool:
    """Whether `digits`, in the list `found`, name something, as against measuring it."""
    if precedes(found, _COUNTED) and not follows(found, "[A-Z_@]|(?:RFC|JEP|ISO) "):
        return False
    if len(digits) > 2 and follows(found, _IN_NAME) and not (digits.endswith("00") or precedes(found, r"[KkWw]\+")):
        return True
    reach = 12 if len(digits) < 10 else 3  # the longer the number, the nearer its evidence must be
    is_cued = follows(found, rf"(?:{_AMOUNT_TOPIC})[^，。；号码]{{,{reach}}}")
    is_reached = follows(found, r"(?:[了到至比分第满]|[还里]有|[^ -~号码]为|[高低][是为]|加上|减去) ?|\B-")
    is_amount = bool(is_cued or is_reached or precedes(found, _AMOUNT_AFTER) or re.fullmatch(r"\d\d?99", digits))
    is_word = (follows(found, f"[{HAN}] ?") and not is_amount) or (digits == "618" and precedes(found, "[就还一下大]"))
    if _NAMES.fullmatch(digits) and (is_word or precedes(found, _NOUN)):
        return True
    if follows(found, rf"(?:{_AMOUNT_WORD}|数量|个数)[是为 ]*") and not re.fullmatch("[01]+", digits):
        return False  # whatever the rest of the sentence is about
    is_room = precedes(found, rf"(?<=0[1-9])(?!号)[{HAN}]")  # such as 501
    return rules.is_code(found, is_amount, 3 if is_room or precedes(found, _NOUN) else 4)


@RULES.reads(rf"{NUMBER}|(?<=['\"=])\.\d+")
def _number(found: Match, say: Numerals) -> str:
    written = found[0]
    if not written.isdigit():
        return say.number(written.removesuffix(".00") if precedes(found, " ?[元块]") else written)
    size = len(written)
    if size > 1 and written[0] == "0":
        if size == 2 and precedes(found, " ?[月日号號点點时時]"):
            return say.number(written)
        return say.digits(written) if size == 2 else _code(written, say)
    if (size > 2 or written in ("10", "11")) and _is_name(rules.whole_list(found), written):
        return _code(written, say)
    label = f"|{rules.NUMBERED}" * bool(precedes(found, " ?[对只把首本支包像起]"))  # these start other words too
    is_ordinal = follows(found, rf"(?:第(?:\d+[-~到至、])?|[A-Za-z]-?|星期|周|[:/]{label}){_GAP}")
    is_ordinal = is_ordinal or precedes(found, r"次[方幂]|(?<=[号区苑]2)栋|栋(?:\d|.单元)")  # in an address
    is_pair = written == "2" and not is_ordinal and precedes(found, rf"(?:[-~到至]\d+)?{_COUNTED}")
    return "两" if is_pair else say.number(written)


RULES.replace(rf"(?<=[\dbkw{HAN}])/s\b(?!/)", "每秒")
_PER = rf"/(?![美欧日港]元|人民币)(?=[日月晚桶手兆]|盎司|(?:{UNIT}|[dS]|mol){WORD_END}|{_MEASURE_WORD})"
RULES.replace(_PER, "每", after=rf"[元块钱次米里克转吨人个条杯桶\d]|\d\+? ?(?:[{HAN}]{{1,3}}\+?|[%NJ]|{UNIT})")
RULES.replace(rf"(?:(?<=\d元)|(?<=\d[万美欧港][元分]))/(?=[{HAN}])(?!.?[元币镑]|人民币)", "每")
RULES.replace(r"(?<=\d)#(?!\d| ?[号键])", "号", after=r"(?<![A-Za-z\d])\d+")
RULES.replace(r"/(?=\d+ ?mmHg)", "，")
RULES.replace(r"(?<=19\d0|20[12]0)s\b", "年代")
RULES.replace(r"\*(?=ST[^ -~])|(?<=\b[2-5])\*(?=级|的?(?:酒店|宾馆))", "星")  # a share's warning, a hotel's class
RULES.replace(r"(?:(?<=\b2)|(?<=\b20))[x×](?=\d\d? ?财?年)", "X")  # a textbook's year, 20×8年
RULES.replace("&&", "且")
RULES.replace(r"\|\|(?= ?[\w(!])", "或", after=r"^[^|]*[\w)] ?")
RULES.replace(r"\^(?= )", "异或", after=r"(?:异或|[Hh]ash|哈希|位运算|>>).*(?<=[A-Za-z)]) ")
RULES.replace(r"\*(?==)", "乘")
RULES.replace(r"(?<=\()\*(?=\))|(?<=(?i:select) )\*", "星号")
RULES.replace(r"\+(?=∞)", "正")
RULES.replace(r"°C", "摄氏度")
RULES.replace(r"[~至到](?=[1-9]\d? ?(?:°C|度|摄氏))", "到零上", after=r"\B-\d+")  # or both ends sound like frost
RULES.include(rules.SIGN_RULES)

# The model passes over a sign that is left, so these get their sense, or at least their name.
_SYMBOL = r"[A-Za-zα-ω]\d?(?![\w-])"
RULES.replace(r"-(?!\w)", "减", after=r"\b(?:AAA?|BBB?|CCC)")  # a credit rating
RULES.replace("-(?==)", "减", after=r"\w ?")
RULES.replace(rf"-(?= ?(?:{_SYMBOL}|[(|]))", "杠", after=r"(?:(?<![\w-])(?:[A-Za-zα-ω]\d?|\d+[a-z]?)|[)）|]) ?")
RULES.replace(rf"-(?![A-Z])(?={_SYMBOL})", "杠", after=f"[(（,，= {HAN}]|^")
RULES.replace(r"-(?= [\d.]++(?! ?[年月日]))", "杠", after=rf"[\w{HAN}] ")
RULES.replace(rf"/(?=[-+A-Za-z{HAN}])", "斜杠", after=rf"(?<![\w./])[\d.]+(?:%|[{HAN}]{{,2}})|[)）]")
RULES.replace(rf">(?= ?[{HAN}])", "大于", after=rf"(?:[若当]|如果|[排顺]序|优先级|[度能]：)[^<]*[^ -~] ?|[{FACTOR}]")
RULES.replace(rf"<(?= ?[{HAN}]{{1,4}}(?:时(?!间)|(?![\w{HAN}>])))", "小于", after=f"[{HAN}] ?")
RULES.replace(r"\|", "的绝对值", after=rf"(?<![A-Za-z|])\|{rules.ABSOLUTE}")
RULES.replace(r"(?<![\w)|])\|(?=[-\w(])", " ")
RULES.replace(rf"&(?= ?(?:[\d(~{HAN}]|[a-z]\w*+(?!=)))", "与", after=rf"[\da-z)）{HAN}] ?")
RULES.replace(r"(?<=[a-z)])%(?![\dA-F]{2}\b)(?=\w)", "模")
RULES.replace(r"(?<=\d)°", "度")
RULES.replace("′", "分", after=r"°\d+")
RULES.replace(rf"(?<=[)）a-z\d])\^(?=[(（{HAN}])|(?<=\) )\^(?= ?[(（{HAN}])", "乘方")
RULES.replace(rf"#(?=[{HAN}])|(?<=[{HAN}])#", " ")  # around a topic
