"""What the three languages' reading rules share: numerals, units, and the meanings of signs and addresses.

A guess needs evidence. A sign gets a reading such as "to" or "minus" only if the words nearby show it. Otherwise it is
a pause, its name, or left as it is.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from cosyvoice.text.characters import CJK, FACTOR, HAN, LATIN, STAND_IN

_DIGITS = {
    "en": ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"),
    "zh": tuple("零一二三四五六七八九"),
    "ja": ("ゼロ", *"一二三四五六七八九"),
}
_SCALES = {
    "en": ("", " thousand", " million", " billion", " trillion", " quadrillion", " quintillion"),
    "zh": ("", "万", "亿", "万亿"),
    "ja": ("", "万", "億", "兆"),
}
_POINT = {"en": " point ", "zh": "点", "ja": "点"}
_POWER = {"en": " to the power of {}", "zh": "的{}次方", "ja": "の{}乗"}
_TEENS = ("ten", "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen")
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_ORDINALS = {"one": "first", "two": "second", "three": "third", "five": "fifth", "eight": "eighth", "nine": "ninth"}
_PLACES = ("千", "百", "十", "")


class Numerals:
    """One language's numbers."""

    def __init__(self, language: str) -> None:
        self.language = language
        self._space = " " if language == "en" else ""

    def digits(self, written: str) -> str:
        """Digit by digit; whatever else is in `written` is passed over."""
        return self._space.join(_DIGITS[self.language][int(digit)] for digit in written if digit.isdecimal())

    def number(self, written: str) -> str:
        """A whole or decimal number, with or without commas."""
        whole, _, decimals = written.replace(",", "").partition(".")
        is_long = len(whole) > (21 if self.language == "en" and "," in written else 15)  # for the scale words
        words = self.digits(whole) if is_long else self.cardinal(int(whole)) if whole else ""
        return (words + _POINT[self.language] + self.digits(decimals)).strip() if decimals else words

    def cardinal(self, value: int) -> str:
        if not value:
            return _DIGITS[self.language][0]
        base = 1000 if self.language == "en" else 10000
        groups = [(value // base**power % base, scale) for power, scale in enumerate(_SCALES[self.language])][::-1]
        if self.language == "zh":
            return _chinese(groups)
        spell = _english if self.language == "en" else _japanese
        return self._space.join(spell(group) + scale for group, scale in groups if group)

    def ordinal(self, value: int) -> str:
        """In English; the other languages only put a character before the cardinal."""
        last = value % 100
        words = f"{self.cardinal(value - last)} and {_english(last)}" if value > last > 0 else self.cardinal(value)
        start, space, word = words.rpartition(" ")
        return start + space + (_ORDINALS.get(word) or re.sub("ve$", "f", re.sub("y$", "ie", word)) + "th")


def _english(group: int) -> str:
    hundreds, tens, ones = map(int, f"{group:03}")
    words = [_DIGITS["en"][hundreds], "hundred", "and" * bool(tens or ones)] if hundreds else []
    words += [_TEENS[ones]] if tens == 1 else [_TENS[tens - 2] * bool(tens), _DIGITS["en"][ones] * bool(ones)]
    return " ".join(filter(None, words))


def _japanese(group: int) -> str:
    places = zip(map(int, f"{group:04}"), _PLACES, strict=True)
    return "".join(_DIGITS["ja"][digit] * (digit > 1 or not place) + place for digit, place in places if digit)


def _chinese(groups: list[tuple[int, str]]) -> str:
    words = ""
    for group, scale in groups:
        places = zip(map(int, f"{group:04}"), _PLACES, strict=True)
        spelled = "".join(_DIGITS["zh"][digit] + place * bool(digit) for digit, place in places)
        words += spelled.rstrip("零") + scale if group else "零"
    words = re.sub("零+", "零", words).strip("零")
    return re.sub("^一十", "十", re.sub("^二(?=[百千万亿])", "两", re.sub("万亿(?=.*亿)", "万", words)))


Match = re.Match[str]
Reading = Callable[[Match, Numerals], str | None]

NUMBER = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?)"
WORD_START = rf"(?<![{LATIN}\d])"
WORD_END = rf"(?![{LATIN}\d])"


class Rules:
    """Patterns with their readings, tried in the order given. A reading may decline by returning None.

    So that streamed text can be released early, a rule looks at most three words past what it matches, or
    past the last operator of a sum.
    """

    def __init__(self, *earlier: "Rules") -> None:
        self._rules: list[tuple[re.Pattern[str], str, Reading]] = []
        self.include(*earlier)

    def include(self, *others: "Rules") -> None:
        self._rules += [rule for rules in others for rule in rules._rules]

    def reads(self, pattern: str, after: str = "") -> Callable[[Reading], Reading]:
        def register(reading: Reading) -> Reading:
            self._rules.append((re.compile(pattern, re.ASCII), after, reading))
            return reading

        return register

    def replace(self, pattern: str, words: str, after: str = "") -> None:
        self.reads(pattern, after)(lambda found, say: words)

    def means(self, pattern: str, meaning: str, after: str = "") -> None:
        self.reads(pattern, after)(lambda found, say: word(meaning, say))

    def read(self, text: str, position: int, say: Numerals) -> tuple[str, int] | None:
        """The words for what starts at `position`, and where it ends."""
        for pattern, after, reading in self._rules:
            found = pattern.match(text, position)
            if found and (not after or follows(found, after)) and (words := reading(found, say)) is not None:
                return words, found.end()
        return None


def any_of(choices: Iterable[str]) -> str:
    return "(?:" + "|".join(map(re.escape, sorted(choices, key=len, reverse=True))) + ")"


def follows(found: Match, pattern: str, reach: int = 48) -> Match | None:
    """Whether the text before the match ends in `pattern`."""
    return _compiled(f"(?:{pattern})$").search(found.string, max(found.start() - reach, 0), found.start())


def precedes(found: Match, pattern: str) -> Match | None:
    """Whether the text after the match starts with `pattern`."""
    return _compiled(pattern).match(found.string, found.end(), found.end() + 48)


def is_about(found: Match, topic: str) -> bool:
    """Whether a word of the topic comes earlier in the sentence, or within the next three words."""
    gap = rf" ?(?:[{CJK}]{{,4}}|(?:\w+ ){{,2}})"
    return bool(follows(found, f"(?:{topic}).*") or precedes(found, f"{gap}(?:{topic})"))


def whole_list(found: Match) -> Match:
    """The list or range of equally long numbers that this one is in. They share the words around it, and a reading."""
    member = rf"(?<![\w.])(?!0)\d{{{min(len(found[0]), 20)}}}(?!\.?\d)"
    mark, joint = " ?[、,，/~] ?", "(?:,? (?:and|or|to) | ?[-和与或及到至] ?)"
    first = follows(found, f"(?:{member}(?:{mark}|{joint}))++", 120) or found
    last = precedes(found, f"(?:{mark}{member})*(?:{joint}{member})?") or found
    return _compiled(".*").match(found.string, first.start(), last.end()) or found


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)


class Name(NamedTuple):
    one: str
    many: str
    zh: str
    ja: str


def _rows(text: str) -> dict[str, dict[str, str]]:
    """Rows are `symbols | English | Chinese | Japanese`, and end at a semicolon or the line's end."""
    rows = (map(str.strip, row.split("|")) for row in re.split("[;\n]", text.strip()))
    return {key: dict(zip(_DIGITS, words, strict=True)) for keys, *words in rows for key in keys.split()}


def _table(text: str) -> dict[str, Name]:
    """The English plural adds an s, unless it follows a slash."""
    rows = ((symbol, *row["en"].partition("/"), row) for symbol, row in _rows(text).items())
    return {symbol: Name(one, many or one + "s", row["zh"], row["ja"]) for symbol, one, _, many, row in rows}


UNITS = _table("""
    km KM | kilometer | 公里 | キロメートル ; m | meter | 米 | メートル ; cm | centimeter | 厘米 | センチメートル
    mm | millimeter | 毫米 | ミリメートル ; μm µm | micrometer | 微米 | マイクロメートル
    nm | nanometer | 纳米 | ナノメートル ; mi | mile | 英里 | マイル ; yd | yard | 码 | ヤード
    ft | foot/feet | 英尺 | フィート ; km² km2 | square kilometer | 平方公里 | 平方キロメートル
    m² m2 sqm | square meter | 平方米 | 平方メートル ; cm² cm2 | square centimeter | 平方厘米 | 平方センチメートル
    ft² sqft | square foot/square feet | 平方英尺 | 平方フィート ; m³ m3 | cubic meter | 立方米 | 立方メートル
    cm³ cm3 | cubic centimeter | 立方厘米 | 立方センチメートル ; L l | liter | 升 | リットル
    ml mL | milliliter | 毫升 | ミリリットル ; dL dl | deciliter | 分升 | デシリットル ; gal | gallon | 加仑 | ガロン
    tsp | teaspoon | 茶匙 | ティースプーン ; tbsp Tbsp | tablespoon | 汤匙 | テーブルスプーン ; t | ton | 吨 | トン
    kg Kg KG kgs | kilogram | 千克 | キログラム ; g | gram | 克 | グラム ; mg | milligram | 毫克 | ミリグラム
    μg µg mcg | microgram | 微克 | マイクログラム ; lb lbs | pound | 磅 | ポンド ; oz | ounce | 盎司 | オンス
    mmol | millimole | 毫摩尔 | ミリモル ; yr yrs | year | 年 | 年 ; h hr hrs | hour | 小时 | 時間
    min mins | minute | 分钟 | 分 ; s sec secs | second | 秒 | 秒 ; ms | millisecond | 毫秒 | ミリ秒
    μs µs | microsecond | 微秒 | マイクロ秒 ; ns | nanosecond | 纳秒 | ナノ秒
    mph | mile per hour/miles per hour | 英里每小时 | マイル毎時
    kph kmh | kilometer per hour/kilometers per hour | 公里每小时 | キロメートル毎時
    rpm | revolution per minute/revolutions per minute | 转每分钟 | 回転毎分
    bpm | beat per minute/beats per minute | 次每分钟 | 拍毎分
    fps | frame per second/frames per second | 帧每秒 | フレーム毎秒
    °C ºC | degree Celsius/degrees Celsius | 摄氏度 | 度
    °F ºF | degree Fahrenheit/degrees Fahrenheit | 华氏度 | 度ファーレンハイト ; ° | degree | 度 | 度
    Hz | hertz/hertz | 赫兹 | ヘルツ ; kHz KHz | kilohertz/kilohertz | 千赫兹 | キロヘルツ
    MHz | megahertz/megahertz | 兆赫兹 | メガヘルツ ; GHz | gigahertz/gigahertz | 吉赫兹 | ギガヘルツ
    V | volt | 伏 | ボルト ; kV | kilovolt | 千伏 | キロボルト ; mA | milliamp | 毫安 | ミリアンペア
    mAh | milliamp hour | 毫安时 | ミリアンペアアワー ; W | watt | 瓦 | ワット ; kW KW kw | kilowatt | 千瓦 | キロワット
    MW | megawatt | 兆瓦 | メガワット ; GW | gigawatt | 吉瓦 | ギガワット ; Wh | watt hour | 瓦时 | ワット時
    kWh kwh | kilowatt hour | 千瓦时 | キロワット時 ; Ω | ohm | 欧姆 | オーム ; hp | horsepower/horsepower | 马力 | 馬力
    cal | calorie | 卡路里 | カロリー ; kcal | kilocalorie | 千卡 | キロカロリー ; kJ | kilojoule | 千焦 | キロジュール
    Pa | pascal | 帕 | パスカル ; hPa | hectopascal | 百帕 | ヘクトパスカル ; kPa | kilopascal | 千帕 | キロパスカル
    MPa | megapascal | 兆帕 | メガパスカル
    mmHg | millimeter of mercury/millimeters of mercury | 毫米汞柱 | 水銀柱ミリメートル ; dB | decibel | 分贝 | デシベル
    KB kB | kilobyte | KB | キロバイト ; MB | megabyte | MB | メガバイト ; GB | gigabyte | GB | ギガバイト
    TB | terabyte | TB | テラバイト ; kbps Kbps | kilobit per second/kilobits per second | 千比特每秒 | キロビット毎秒
    Mbps | megabit per second/megabits per second | 兆比特每秒 | メガビット毎秒
    Gbps | gigabit per second/gigabits per second | 吉比特每秒 | ギガビット毎秒 ; KiB | kibibyte | KiB | キビバイト
    MiB | mebibyte | MiB | メビバイト ; GiB | gibibyte | GiB | ギビバイト ; px | pixel | 像素 | ピクセル
    % | percent/percent | % | パーセント ; ‰ | per mille/per mille | ‰ | パーミル ; ¢ | cent | 美分 | セント
""")
CURRENCIES = _table("""
    $ US$ USD | dollar | 美元 | ドル ; HK$ HKD | Hong Kong dollar | 港元 | 香港ドル
    A$ AUD | Australian dollar | 澳元 | 豪ドル ; C$ CAD | Canadian dollar | 加元 | カナダドル
    S$ SGD | Singapore dollar | 新加坡元 | シンガポールドル ; NT$ | Taiwan dollar | 新台币 | 台湾ドル
    € EUR | euro | 欧元 | ユーロ ; £ GBP | pound | 英镑 | ポンド ; ¥ | yen/yen | 元 | 円
    JPY | yen/yen | 日元 | 円 ; RMB CNY | yuan/yuan | 元 | 元 ; ₩ KRW | won/won | 韩元 | ウォン
    ₹ INR Rs. | rupee | 卢比 | ルピー ; ₽ | ruble | 卢布 | ルーブル ; NZ$ | New Zealand dollar | 新西兰元 | NZドル
""")
UNIT = any_of(UNITS)
CURRENCY = any_of(CURRENCIES)


SIGN_RULES = Rules()
OPERATORS = "-–−+*/×÷^=<>"

_WORDS = _rows("""
    minus − | minus | 减 | 引く        ; negative | minus | 负 | マイナス     ; frost | minus | 零下 | マイナス
    to ⟶ | to | 到 | から              ; score | to | 比 | 対                ; about | about | 约 | 約
    pause | , | ， | 、                ; link |   | 杠 | の                  ; slash | slash | 斜杠 | スラッシュ
    star | star | 星号 | 米印          ; hash | hash | 井号 | シャープ        ; blank | blank | 空格 | 空欄
    + | plus | 加 | プラス             ; × | times | 乘 | かける             ; ÷ | divided by | 除以 | 割る
    = == === | equals | 等于 | イコール ; ≠ != | is not equal to | 不等于 | ノットイコール
    < | less than | 小于 | 小なり       ; ≤ <= | less than or equal to | 小于等于 | 小なりイコール
    > | greater than | 大于 | 大なり    ; ≥ >= | greater than or equal to | 大于等于 | 大なりイコール
    ± +/- | plus or minus | 正负 | プラスマイナス ; ≈ | is approximately | 约等于 | ニアリーイコール
    √ | the square root of | 根号 | ルート ; ∞ | infinity | 无穷大 | 無限大  ; ² | squared | 的平方 | の二乗
    ³ | cubed | 的立方 | の三乗         ; ✓ | yes | 是 | あり                ; ✗ | no | 否 | なし
    ↑ | up | 上升 | 上昇               ; ↓ | down | 下降 | 下落              ; . | point | 点 | 点
    dash | dash | 杠 | ハイフン        ; pair | , | 杠 | 、                  ; ++ | plus plus | 加加 | プラスプラス
    ! | factorial | 的阶乘 | の階乗     ; % | modulo | 模 | モジュロ
    << | shifted left by | 左移 | 左シフト ; >> | shifted right by | 右移 | 右シフト
    ⌋ | rounded down | 向下取整 | 切り捨て ; ⌉ | rounded up | 向上取整 | 切り上げ ; ∅ | the empty set | 空集 | 空集合
    ⟯ | right end excluded | 左闭右开 | 右開区間 ; ⟮ | left end excluded | 左开右闭 | 左開区間
""")
# These also draw faces, as in (≧∇≦), so they are read only before a term.
SIGNS = _rows("""
    ∈ | in | 属于 | 属する ; ∉ | not in | 不属于 | 属さない ; ⊂ ⊆ ⊊ ⫋ | is a subset of | 包含于 | 含まれる
    ∪ | union | 并 | カップ ; ∩ | intersect | 交 | キャップ ; ⊃ ⊇ | is a superset of | 包含 | 含む
    ∀ | for all | 任意 | 任意の ; ∃ | there exists | 存在 | ある ; ¬ | not | 非 | ノット ; ∧ | and | 且 | かつ
    ∨ | or | 或 | または ; ⊕ | circled plus | 圈加 | 丸プラス ; ⟺ | if and only if | 等价于 | 同値
    ∵ | because | 因为 | なぜなら ; ∴ | therefore | 所以 | ゆえに ; ∝ | is proportional to | 正比于 | 比例
    ∑ | sum | 累加 | シグマ ; ∏ | product | 连乘 | パイ ; ∫ | integral | 积分 | インテグラル ; ∂ | partial | 偏 | デル
    ⟬ | from | 从 | 、 ; ⟭ | of | ， | まで ; ⟼ | approaches | 趋于 | 近づく ; ∛ | the cube root of | 三次根号 | 三乗根
    ∠ | angle | 角 | 角 ; ⊿ | triangle | 三角形 | 三角形 ; ⊥ | is perpendicular to | 垂直于 | 垂直
    ∥ | is parallel to | 平行于 | 平行 ; ≌ ≅ | is congruent to | 全等于 | 合同 ; ∽ | is similar to | 相似于 | 相似
    ≡ | is equivalent to | 恒等于 | 合同 ; ≪ | much less than | 远小于 | 十分小 ; ≫ | much more than | 远大于 | 十分大
    ≮ | not less than | 不小于 | 以上 ; ≯ | not greater than | 不大于 | 以下 ; ∓ | minus or plus | 负正 | 負正
""") | {odd: _WORDS[usual] for odd, usual in zip("≦⩽≧⩾≒⋅∙", "≤≤≥≥≈××", strict=True)}
_WORDS |= SIGNS

_LETTER = r"(?<![A-Za-z'])[A-Za-z](?![A-Za-z])"
_BARE = rf"(?:{CURRENCY}?\.?(?>{NUMBER})(?:[A-Za-z%°]{{1,3}}| [mb]illion|月\d+日|[{CJK}]{{1,2}})?|{_LETTER})"
_TERM = rf"(?: ?[(（√]*-?{_BARE}[)）²³]* ?)"
_WORDY_TERM = rf"(?: ?\(*(?:{_BARE}|[A-Za-z]{{2,}}|[{CJK}]{{1,3}})(?: [A-Za-z]+)?\)* ?)"
_NAME = rf"(?:[{CJK}]{{1,5}}|(?:[A-Za-z]+ )?[\w$.,%]+)"
_OPERAND = rf" ?(?:-?{_BARE}|[(（√π])"
_DIVISOR = r" ?(?:[√π]|\(\d|[nx]\))"  # whatever stands before the slash
_VARIABLE = r"(?<![A-Za-z\d'])(?<!\S-)(?:[b-df-zN]|\d+[b-dnp-ru-vx-z]) ?"
_QUANTITY = (
    r"(?<![A-Za-z])(?:length|len|size|count|sum|total|index|width|height|mid|pos|capacity|state|num)"  # in programs
)
ABSOLUTE = r"(?![\d.]+(?:\||$)| )(?:[-−+*/^²().\d √α-ω]|[A-Za-z](?![a-z]))+(?<! )"  # what two bars may hold
_EQUALS = "[=≈≠]|等于|等於"
_ASKED = (
    r"(?i:\b(?:(?:what|how much|difference|remainder|result|answer)(?: is|'s)|calculat(?:e|ing)|compute|solve|evaluate"
    r"|(?:result|calculation) (?:of|for)|simplif(?:y|ie[sd] to)|subtract|work out):?)"
    r"|(?:计算|算一?[下算]|(?<![要需请追寻供力])求)[:：]?"
)
# From one of these to the end of the clause, a sign between spaces is an operator, whatever words it joins.
_FORMULA_START = r"= |[≈÷^]|[*×] \(|[(（][^()]+ [-+] [^()]+[)）]|公式[:：]|(?:formula|calculated|defined) as:?"
_OPEN_FORMULA = rf"(?:{_FORMULA_START})(?:(?! (?:is|are|was|so|but) )[^,;:，。；：]|(?<=\d),\d)* "
_ANSWERED = r"equals|(?:gives|leaves|makes) -?\d|是多少|得几|得多少|的差|的结果|は(?:いくつ|\d+です)"
# What a numbered heading starts with: the dash after its number only sets it apart.
LABEL = (
    r"(?i:\b(?:option|plan|step|day|week|phase|part|level|tier|item|question|chapter|section|lesson|round|stage|table|tip"
    r"|rules?|size|figure|room|seat|row|gate|exit|apt\.?|apartment|flat|unit|platform|model|type|no\.)(?: is)? |#"
    r"|file number:? |(?:方案|选项|步骤|套餐|座位号?|型号|图|表|式[(（])[是为 ]?)"
)
NUMBERED = "[图表例题]|方[案法式]|步骤|选项|版本|[线进]程|事务|节点|参数|类型|阶段|规则|条件|情[况形]|附[件录]|套餐"
BOOK = "(?:[章音记书篇传]|[志记纪][上下]) ?"  # before a chapter and verse
_MEASURE = r"(?:[万亿]{0,2}[美欧港日]?[元円]|[万亿]{1,2}|小时|分钟|点半|个月|[年月日号点时時分岁度人天周秒千百])"
_SUFFIX = rf"(?: ?(?:{UNIT}|[AaPp]\.?[Mm]\.?)|st|nd|rd|th|bn| [mb]illion|[kKMBwx#])(?![A-Za-z])| ?{_MEASURE}"
# After a name, 2018-19 may be a document's number. A pause in it suits a span of years too.
DOCUMENT = r"\b(?!In |From |During |FY )[A-Z][\w.)]* "
_SCORE_BEFORE = (
    r"(?i:\b(?:ratio|odds|scale|score|won|wins?|lost|lead|led|drew|tied|voted?|beat \w+|margin|mix\w*|dilut\w+)"
    r"(?: of| is| was| it| by| at)* )|(?:比分|[战戰打]成|战绩|スコア|割合|試合)[是为為はがを:： ]*"
)
_SCORE_AFTER = (
    r" (?:ratio|odds|scale|win|victory|loss|defeat|lead|draw|vote|aspect|screen|format)|で[勝負敗引]|の[比割]"
    r"| ?(?:的比|[战戰]平|[战戰获獲险大小完]?[胜勝]|[击擊][败敗]|不[敌敵]|[领領]先|落后|[赢贏输輸]|[惜告]?负|[逼打]平"
    r"|稀释|混[合匀]|[配调][制比成置]|勾兑)"
)
_BEFORE_NEGATIVE = (
    "为為是到至温率得于约了值和与乘以加减去有即达额点差分比如数若把将回中用取在从或报让使令果置的打含亏益润"
)
_COMMAND = r"\b(?:kill|killall|pkill|head|tail|gzip|ping|log|ls|ssh|curl) "
_INGREDIENT = r"\d[\d/]* ?(?:个(?!百分|基点|点)|[杯瓣片只根勺磅颗条张]|[汤茶]匙|盎司)"
_KEY_BEFORE = r"(?i:\b(?:press\w*|dial|hit|tap|enter|followed by)(?: the)? |按下? ?|[拨撥]打?)[\d*#]*"
_KEY_AFTER = r"[)\"”]? (?:key|button|sign|symbol)| ?(?:[号號]?[键鍵]|[号號]|ボタン|キー|を押)"
_DATE_BEFORE = r"(?i:\b(?:on|due|dated?|until|since|deadline|\w+day)(?: is|[:,])? )|(?:定于|截[止至到]+|日期|期限).?.?"
_DATE_AFTER = (
    r" ?(?:[(（][月火水木金土日周星]|から|まで|[日号起]|开[学始幕业会]|举[行办]|发布|上[线映]|出发|之?前|截止|[上下]午"
    r"|晚|早[上晨]|凌晨|入住|退房|到[店的]|at \d|是?..节(?![点省约])|に[行開予発])"
)
_START_OF_TIME = r"周[一二三四五六日末]|星期|公元|[上中下]午|晚上|次日|凌晨|[早晚前]\d"
_YEAR_OR_DAY = r"20[0-2]\d\b(?![.,]\d| ?[万亿元])|\d+ ?[年月日]"
_WEAK_DATE_BEFORE = r"(?i:(?:through|before|after|closed|\b(?:start|end|expire)s?|(?:mov|schedul)ed \w+) )|[在从至] ?"
_FRACTION_BEFORE = r"(?:(?i:simplif|reduces|probabil|answer|equal|multipl|概率)\D{0,24}|[的占约約の=得]|[等当]于) ?"


def word(meaning: str, say: Numerals) -> str:
    words = _WORDS[meaning][say.language]
    return words if say.language != "en" else ", " if words == "," else f" {words} "


def holds_minus(found: Match) -> bool:
    """Whether what looks like a telephone number or a span of years is a subtraction."""
    is_asked = precedes(found, r" ?(?:[=+*×÷]|等于|equals)") or follows(found, rf"(?:{_ASKED}) ?")
    return bool(is_asked and "-" in found[0] and not (re.search(r"(?<!\d)0\d", found[0]) or precedes(found, " ?年")))


def in_sum(found: Match) -> bool:
    """Whether an operator, an equals sign or a question nearby shows that this sign is arithmetic."""
    if precedes(found, rf"{_TERM}(?:[-–/]{_TERM})*(?:{_EQUALS}|{_ANSWERED}|[+*×÷^<>≤≥−]{_TERM}(?![A-Za-z]))"):
        return True
    if follows(found, rf"(?:{_ASKED}|{_TERM}(?:[+*×÷^−]|/(?= ?\()))(?:{_TERM}[-–/])*{_TERM}"):
        return True
    if follows(found, r"[(（][^()（）]+") and precedes(found, rf" ?{_NAME}[)）] ?[/*×^] ?[\w(（${CJK}]"):
        return True
    if found[0] in "-–/*x" and precedes(found, " ") and follows(found, _OPEN_FORMULA, 120) and not _rises(found):
        return True
    is_wordy = found[0] == "*" or precedes(found, f" |[{CJK}]")
    return bool(is_wordy and precedes(found, rf"(?:{_WORDY_TERM}[-–/+*×])*{_WORDY_TERM}(?:{_EQUALS})|{_TERM}is -?\d"))


def _after_equals(found: Match) -> bool:
    symbols = rf"(?:=|\^\w)(?:[-+*/×÷^!().\d π²³√]|{_LETTER})*(?:[\d)!π²³]|{_LETTER}) ?"
    in_formula = follows(found, symbols) and not precedes(found, r" [a-z]{2,}\b(?!\()")
    return bool(in_formula or follows(found, rf"=(?:{_WORDY_TERM}[-–/+*×])*{_WORDY_TERM}"))


def is_score(found: Match) -> bool:
    """For a match that is a whole `3:1`, or only its sign."""
    topic = r"(?i:\bratios?\b)|比[例值率]|[之的]比(?![赛较])" + "|屏|显示器|screen|monitor" * (found[0] == "16:10")
    in_topic = is_about(found, topic) and not follows(found, "[午晚早至到在于以] ?")
    is_ratio = ":" in found[0] and (in_topic or follows(found, r"(?:比|总分|(?<![所可])以|按照?)[是为 ]*\d*"))
    return bool(is_ratio or follows(found, rf"(?:{_SCORE_BEFORE})\d*") or precedes(found, rf"\d*(?:{_SCORE_AFTER})"))


def is_elapsed(found: Match) -> bool:
    """Whether a time counts from zero with no sign of a day. Only its numbers are said, which suits midnight too."""
    is_zero = re.match("0?0:", found[0]) or follows(found, r"(?<![\d:])0?0:[\d:]+ ?[-–~] ?")
    is_day = precedes(found, r" ?[-–~至到] ?(?:0?[6-9]|[12]\d):") or re.match(r"(?:0?[6-9]|[12]\d):", found[0])
    return bool(is_zero) and not (is_day or follows(found, r"(?:[晨晚夜天日号午间]|\d[-/]\d+|[12]\d:\d\d| at ).{,9}"))


def dash_at(found: Match, group: int) -> str | None:
    """The meaning of the dash in a longer match."""
    return _dash_meaning(_compiled(".").match(found.string, found.start(group)) or found)


def _dash_meaning(found: Match) -> str | None:
    """None leaves the dash as it is, and "" is the hyphen of a name."""
    left = follows(found, rf"({CURRENCY})?({NUMBER})({_SUFFIX})?[{STAND_IN}]?( ?)")
    right = precedes(found, rf"( ?)({CURRENCY})?(-?{NUMBER})({_SUFFIX})?")
    is_hyphen = found[0] in "-–"
    if follows(found, "[-—]") or (precedes(found, "[-—]") and not (left and right)):
        return None
    if follows(found, rf"{LABEL}\d+ ") and precedes(found, " "):
        return "pause"
    if is_hyphen and _is_subtraction(found, bool(left)):
        return "minus"
    is_open_range = follows(found, r"\d(?:\.x)?" + " " * bool(precedes(found, " "))) and precedes(found, r" ?[\w+]")
    if (found[0] == "~" and (is_open_range or (left and right))) or (follows(found, "[在从] ?[01]") and not right):
        return "to"
    rises = left and right and left[3] in (None, right[4]) and _value(left[2]) < _value(right[3])
    is_pair = rises and (follows(found, rf"[{HAN}] ?[\d.]+\D{{2,4}}") or precedes(found, r"\d+ [a-z]+s\b"))
    is_change = left and right and right[4] == "%" and is_hyphen and re.match(f" ?[{HAN}]", left[3] or "")  # 5月-3%
    if left and right and not is_change and (not left[4] or right[1] or is_pair):  # "3 -5" is two numbers
        return _between_numbers(found, left, right)
    counter = follows(found, rf"[\d半X] ?([{CJK}]{{1,4}}) ?")
    if counter and right and found.string[right.end(3) : right.end(3) + 6].lstrip().startswith(counter[1]):
        return "to"  # both ends count the same thing
    if counter and right and re.fullmatch("[毫厘千公]?[米克斤升里吨]|[块毛角折]", counter[1]) and right[4] != "%":
        return "dash"  # between two measures, it is no number's sign
    if (low := follows(found, r"(?<![A-Za-z])(FY ?|[A-Z])(\d+) ?")) and (high := precedes(found, rf" ?{low[1]}(\d+)")):
        return "to" if low[1][0] in "FQ" or int(low[2]) < int(high[1]) else "dash"
    if found[0] == "~" and right and right[3] != "0" and not follows(found, r"HEAD|main|master"):
        return "to" if counter else "pause" if follows(found, f"[{CJK}](?<![为是约在需要有达はが])") else "about"
    if follows(found, r"(?:周|星期).|\d[年点]半?|:\d\d") and precedes(found, _START_OF_TIME):
        return "to"
    if found[0] == "~":
        return "to" if _joins_ends(found) else None
    if not is_hyphen or follows(found, r"[A-Za-z\d)]"):
        if is_hyphen and left and precedes(found, r"[a-z]\b"):
            return "dash"  # 1-n may be a range or a difference
        if is_hyphen and follows(found, "[A-Za-z]{2}") and precedes(found, rf"{NUMBER}(?:[%元万亿]|(?i:bp|pct))"):
            return "negative"  # YoY-3%: a name's number has no unit
        is_term = follows(found, r"\b[a-z]" + r"|\b\d+[A-Z]" * bool(precedes(found, r"\d+[A-Z]\b")))  # a-2b, 10Y-2Y
        return None if not (right and is_hyphen) or right[1] else "dash" if is_term and len(right[3]) < 4 else ""
    negates = precedes(found, r"\(|(?<== -) \(|[a-z]\d?\b") and (in_sum(found) or follows(found, r"[=<>] ?\(*|[\w&]\("))
    if not (negates or precedes(found, rf"{CURRENCY}?\.?(?!0\d{{4}})\d|[∞√π]")):
        return None
    if (not found.start() and precedes(found, _INGREDIENT)) or follows(found, _COMMAND):
        return "dash" if found.start() else ""  # an option, or a bullet with no space after it
    if precedes(found, rf"{NUMBER} ?(?:[~到至] ?-?\d+ ?)?(?:°C|度|摄氏)") and not follows(found, "[角转差纬经].{,4}"):
        return "frost"
    if follows(found, f"[A-Za-z] |[{HAN}] ?") and precedes(found, _YEAR_OR_DAY) and not in_sum(found):
        return "pause"  # before a date
    is_signed = follows(found, f"(?<![{HAN}])|[{_BEFORE_NEGATIVE}]") or not right or right[4]
    if is_signed or precedes(found, r"\d+(?:[.,]\d|[的至到~])") or in_sum(found):
        return "negative"
    return "" if follows(found, "[运歼轰直铀钚碳]") else "dash"  # as in 歼-20; 杠 suits any other name, and a sign too


# What stands before and after a dash that subtracts, as in one less than a count.
_DIFFERENCES = (
    (
        rf"(?:{_QUANTITY}|\bM|\dN|\b[ijkn]) ?|(?:[个总次计节]数|数量|[长高深]度) |计数器?|库存",
        r" ?1(?![\w.,-]\w|\w| [a-z])",
    ),
    (r"(?<![\w.-])1 ?", rf"(?: |(?<! -))(?:0\.\d+(?![-.\d])|[α-ωpq](?![a-z])|[{HAN}]{{1,4}}率)"),
    (r"(?<![\w-])[nmN] ?", r"(?: ?[ijkmnr]| [KM])(?![\w-])"),
    (r"\w ?", r" (?:(?:[a-z]\d){2}|\([a-z] ?[-+] ?\w\))|(?<=\d-)\d+[yz]\b(?!/)|[α-ω][)）]| ?[\d.]+i\b"),
    (r"(?:[a-z][A-Z_]\w+|(?<!')\b[a-z]\d?(?: \w)?) ", r" (?:[a-z]+[A-Z_.]\w|[b-z]\d?\b)"),  # a program's names
    (rf"\b(\w+) ?= ?\1|[/*×] ?[(（][{HAN}]+|满\d+元?", r"[1-9]"),
    (r"\b(?:max|right|high|end) ?", r" ?(?:min|left|low|start) ?[+)]"),
    (rf"{_LETTER} ?\+ ?{_LETTER}.*{_LETTER} ?", r" ?[a-y]\b"),  # the sentence has shown its letters to be quantities
    (rf"(?:{_LETTER}(?<!m)|\))(?:[²³]|\^\d) ?", r" ?(?:[\d(]|[b-z]\b|\w+\()"),
    (rf"(?:\w\(\w*|{_LETTER}²? ?[-+*/] ?\w+|<<\w+)\) ?", r" ?(?:[\d(]|[b-z]\b|\w+\()"),
    (r"[(|](?:[a-z]|\d+[a-z]?)(?:-[a-z\d])* ?", r" ?(?:\d-)?[a-z](?:-[a-z\d])*[)|]"),
    (rf"\d - {NUMBER} ", " "),
    (r"\d ?", rf" {NUMBER} [-x] \d"),
    (r"\bT ?", r" ?\d+ ?(?:[日天年期]|个?[交工])"),  # days before a trade
    (r"(?:\d|\d[a-z]?\))\(\d\d?", r"\d\d?\)(?![:,.，。])"),
)


def _is_subtraction(found: Match, after_number: bool) -> bool:
    is_spaced = bool(precedes(found, " "))
    before_sum = follows(found, "[a-z]{2} ") and precedes(found, r" [\d.]+ = [\d.]+ [-+*/×] \d")
    after_sum = follows(found, r"= [\d.]+ [A-Za-z]{2,} |\w\w=\d+ ") and precedes(found, " [a-z]{3,} [a-z]")
    if before_sum or after_sum or precedes(found, r" (?:an?|the|that|which|so|it|this|and|but) [a-z]|\d+\([a-z]\)"):
        return False  # it sets a sum apart from the words around it, or is in a law's number
    if any(precedes(found, after) and follows(found, before) for before, after in _DIFFERENCES):
        return True
    if (one := follows(found, r"(?<![\w-])([a-z]) ?(\d) ?")) and precedes(found, rf" ?{one[1]} ?[0-{one[2]}]\b(?!-)"):
        return True  # t2-t1, where a range would rise
    in_name = follows(found, rf"{LABEL}(?:[\w-]+ and )?\d+[a-z]|\dG") or precedes(found, r"0\d")
    if in_name or (follows(found, " ") and not is_spaced and not after_number):
        return False
    if follows(found, _VARIABLE) and precedes(found, r" ?\d{1,6}(?![\d-])"):
        return not follows(found, r"\dx") or not precedes(found, r"\d+x")  # "2x-3x" is a range
    if after_number and _rises(found) and precedes(found, rf" ?{NUMBER} ?(?:{_MEASURE}|个)(?![-+*/×÷=)）]|等于)"):
        return bool(follows(found, rf"[-+*/×÷] ?{NUMBER} ?"))  # 计算3-5月的收入 asks for no difference
    is_term = after_number or follows(found, rf"(?:[)）²³]|{_LETTER}) ?|[\w{HAN}] ") or precedes(found, f" ?[{CJK}]")
    is_range = follows(found, rf"= ?\$?{NUMBER}") and _rises(found)  # pH = 6-7
    is_compound = (follows(found, "[A-Za-z]{2}") or precedes(found, r"[a-z]{3,}\b(?!\()")) and not is_spaced
    return bool(is_term and in_sum(found)) or (_after_equals(found) and not (is_range or is_compound))


def _rises(found: Match) -> bool:
    low, high = follows(found, rf"({NUMBER}) ?"), precedes(found, rf" ?\$?({NUMBER})")
    return bool(found[0] in "-–" and low and high and _value(low[1]) < _value(high[1]))


def _between_numbers(found: Match, left: Match, right: Match) -> str:
    if is_score(found) and not (left[3] or right[4]):
        return "score"
    in_name = follows(found, rf"(?:\d-|{LABEL})\d+|[A-Za-z]-?[\d.]+|(?<![\d:./,])0\d") and not left[1]
    if (in_name and right[4] != "%") or precedes(found, r"\d+(?:-\w|室)"):
        return "link" if not follows(found, r"(?i:(?:day|week|chapter|step|level) )\d+") else "to"
    is_document = follows(found, rf"{DOCUMENT}\d{{4}}") and precedes(found, r"\d{1,3}\b")
    is_door = right[4] == "号" and _value(right[3]) < _value(left[2]) < 25  # days may run past the month's end
    is_record = follows(found, r"record (?:is|was) \d+") or precedes(found, r"\d+(?: record\b|['\"](?! ?\w))")
    if is_document or is_door or is_record or precedes(found, r"\d ?(?:(?:查找)?树|背包|规划|分布|损失|矩阵)"):
        return "pair"
    units = [(unit or "").strip() for unit in (left[3], right[4])]
    is_clock = follows(found, r"(?:\d[:/]|20\d\d\.)\d+\D{0,6}") or precedes(found, r" ?\d+(?::\d| ?[ap]\.?m)")
    low, high = _value(left[2]), _value(right[3])
    if right[1] and units[0] == units[1] and low > high > 0 and (left[1] or units[0].endswith(("illion", "元", "%"))):
        return "dash"  # a range would rise
    has_own_units = all(units) and (units[0] == units[1] or not right[1])  # as in 100ms-1s
    if is_clock or has_own_units or re.match("[^ -~]|[aApPsnrt]", units[0]):
        return "to"
    is_one_kind = not (right[2] and not left[1]) and not (left[1] and units[1] == "%") and units[0] in ("", units[1])
    if low > high and follows(found, rf"(?:差[额值价]?|剩[余下]?|[净利]润|即)[为是：\d ]*[(（]?{NUMBER} ?"):
        return "minus"
    may_fall = follows(found, r"-\d+ ?") or re.fullmatch(r"\d{8}", left[2] + right[3])  # as years BC do
    rises = may_fall or low < high
    is_named = follows(found, rf"(?i:\b(?:from|between|ages?|pages|about|range|of):? ){NUMBER} ")
    is_near = high <= (5 * low or 100) + 5 and precedes(found, rf" {NUMBER} ?(?:[A-Za-z%°(]|[{CJK}])")
    is_shown = not right[1] or left[1] or is_named or is_near
    is_hours = follows(found, r"(?i:\b(?:open|hours|works?|from):? )\d+") and low <= 12
    if (is_one_kind and is_shown and (rises or units[0] != units[1] != "")) or is_hours:
        return "to"
    may_be_minus = left[1] or (right[1] and not (right[2] or any(units)))
    return "dash" if may_be_minus else "pair"


def _joins_ends(found: Match) -> bool:
    """Whether a wave dash stands between two times or places, as against drawing out a word."""
    ends = "月火水木金土日年時时分一二三四五六"
    if follows(found, rf"(?:(?<!生)[{ends}]|[\d)）]) ?"):
        return bool(precedes(found, rf" ?[{ends}周星令平昭翌]" + "|。|$" * bool(follows(found, r"\d\D{,3}"))))
    return bool(follows(found, rf"[A-Z][a-z]*|{_LETTER} ?") and precedes(found, r"[A-Z](?!\()| ?[a-z]\b"))


def _value(written: str) -> float:
    return float(written.replace(",", ""))


def month_and_day(found: Match) -> bool:
    """Whether `found`, with the groups of `7/14`, is a date."""
    month, day = int(found[1]), int(found[2])
    is_other = precedes(found, r" of| cup|的[人学用]|[:/KG月]|年期") or follows(found, r"\d[+*×][-+*×/.\d]*")
    is_other = is_other or follows(found, r"\d/" + "|有效期.?.?" * (day > 23))  # a list, or a card's MM/YY
    if is_other or not (1 <= month <= 12 and 1 <= day <= 31) or in_sum(found):
        return False
    if follows(found, _DATE_BEFORE) or precedes(found, _DATE_AFTER) or "0" in (found[1][0], found[2][0]):
        return True
    is_suggested = follows(found, rf"{_WEAK_DATE_BEFORE}|\d/\d+ ?[-–~] ?") or precedes(found, r" ?[-–~] ?\d+/\d")
    return bool(is_suggested) and not (_is_common_fraction(month, day) or follows(found, _FRACTION_BEFORE))


def _is_common_fraction(top: int, bottom: int) -> bool:
    return top < bottom and bottom in (2, 3, 4, 5, 8, 10, 16, 100, 1000) and math.gcd(top, bottom) == 1


def is_fraction(found: Match, top: int, bottom: int) -> bool:
    is_labels = follows(found, r"[\w/]/|[A-Za-z]{2}|第") or precedes(found, " ?(?:[号路岁级楼月K]|年期|季度|线)")
    if is_labels or not 0 < top < bottom:
        return "⁄" in found[0]
    is_part = precedes(found, r" of\b|th") or (precedes(found, " ?[的の]") and math.gcd(top, bottom) == 1)
    is_part = is_part or (top == 1 and bottom > 12 and precedes(found, " ?[秒米]|英寸")) or follows(found, "分数.{,4}")
    is_part = is_part and not follows(found, "[A-Z]{3} ")  # two versions of a product
    if is_part or follows(found, _FRACTION_BEFORE) or in_sum(found) or "⁄" in found[0]:
        return True
    # With no cue, only the fractions of everyday use are not as likely to be dates or marks.
    return _is_common_fraction(top, bottom) or (top == 1 and bottom < 10) or (bottom in (32, 64) and top % 2 == 1)


# The forms of codes, and the topics that show them to be meant. Bits, a date and the best-known ports need none.
_CODES = {
    r"(?:(?=(?:.*1){3})[01]{6,}|(?=.*1.*1)[01]{8,})(?<!000)|20[0-2]\d(?:0[1-9]|1[0-2])[0-3]\d|8080|3306|6379": "",
    r"[01]{3,}": r"(?:二进制|掩码|binary)(?=\D{0,4}$)",
    r"(?=.*1.*1)[01]{3,}": r"二进制|[掩补原反]码|比特|[前后高低][四八两三\d ]{1,3}位|位[级运]|(?i:binary|\bbits?\b)",
    r"[1-5](?!00)[01]\d|429": r"状态|响应|返回|重定向|请求|报错|HTTP|(?i:status|redirect|error|response|request)",
    r"[1-5]0[1-9]": r"Gateway|Not |Found|Forbid|Unauth|Bad |Unavail|Created|Accepted|Moved|Content|Switching|See Other",
    r"[2-5]00": r"状态码|响应码|返回 ?$|错误",
    r"10000": r"电信|打(?![款赏了钱入进到给过])[^ -~]{,3}$",
    r"1[01]": r"(?<![!-'*-~])0[01][,，、 ]",  # two bits, among others
    r"[4-7](?!00)[0-7]{2}": r"权限|chmod|umask|(?i:permission)",
    r"7[0-8]7": r"波音|Boeing|Airbus|(?i:aircraft|airline)",
    r"1[2-9]\d{8}(?:\d{3})?": r"时间戳|(?i:timestamp|[ _]time\b)",
    r"\d{6,}": r"(?:[编代号]码|[编序单账]号|(?<!the )(?<!a )number)(?=[^,，。]{0,3}$)",
    r"\d{3,5}(?<!00)": r"端口|PID|TCP/|UDP/|(?i:\bport\b)",
    r"(?:60[0135]|688|30[01]|399)\d{3}(?<!000)": r"股|行情|指数|涨停|业绩|[建加持]仓|[(（]$",
}
_NAMED_BY_LETTER = {"g": "(?i: (?:signal|network|phone|data|cover|wi|lte))|[网網手信基时套]|内存", "s": "店|管理"}
# Round in tens, or as a computer counts: 1024 and 65535.
_ROUND = "|".join([r"\d{2,3}0|\d{3,4}00|\d+000|\d{21,}", *(f"{2**power}|{2**power - 1}" for power in range(7, 65))])
# A number names something as part of a path, as the value of such a key, or before its explanation.
_KEY = r"/[A-Za-z][\w-]+/|[a-z]:|\b[A-Z]\.[A-Z]\. ?|(?:(?:\b|_|user|person)id|Id|ID|\bport|host|IP)['\"]? ?[:=] ?['\"]?"


def is_code(found: Match, may_be_amount: bool, shortest: int = 5) -> bool:
    """For a whole list that counts nothing. An amount needs evidence, since it is understood digit by digit too."""
    members = re.findall(r"\d+", found[0])
    is_quoted = follows(found, "['\"“]") and precedes(found, "['\"”]")
    is_named = is_quoted or follows(found, _KEY) or (not found.start() and precedes(found, r"(?<!\d{4}) - [A-Z]"))
    if is_named and re.fullmatch(r"(?!(?:1[5-9]|20)\d\d$|\d00$)\d{3,}(?<!000)", members[0]):
        return True
    if any(re.fullmatch(form, one) and is_about(found, topic) for one in members[:2] for form, topic in _CODES.items()):
        return not precedes(found, " [=+*×] ")
    is_plain = len(members[0]) < shortest or all(map(_compiled(_ROUND).fullmatch, members))
    if may_be_amount or is_plain or re.search("[-~到至]|to", found[0]):
        return False
    sign = "[=+*×÷−<>≤≥≈~^%]" if len(members[0]) > 9 else "[-/x=+*×÷−<>≤≥≈~^%]"
    is_term = follows(found, rf"(?:[\d) ]{sign}|[=<>]) ?\(?") or precedes(found, rf"\)? ?(?:[=%]|{sign} ?[\d(])")
    return not (is_term or (len(members[0]) < 10 and found.string.strip(".。") == members[0]))


def is_unit(found: Match, symbol: str) -> bool:
    """Whether the letters after a number may be a unit, as against a variable or part of a name."""
    if follows(found, "[A-Za-z]"):
        return False
    in_equation = precedes(found, r" ?(?:[+=]|[-−] ?\d+[a-z]? ?=)") or follows(found, r"\+ ?|\d[a-z] ?= ?")
    is_variable = symbol.islower() and in_equation and not follows(found, r"\dm ?[*×x] ?")  # but 5m * 2m is an area
    is_named = precedes(found, _NAMED_BY_LETTER.get(symbol, "(?!)")) or re.fullmatch(r"\d{3,}(?<!0)h", found[0])
    is_name = is_named or follows(found, rf"{LABEL}|iPhone ?")
    is_term = is_variable and not re.search("[ /]", found[0])
    return not (len(symbol) == 1 and symbol.isalpha() and (is_name or is_term))


@SIGN_RULES.reads(r"[-–—~]")
def _dash(found: Match, say: Numerals) -> str | None:
    meaning = None if found[0] == "—" and say.language == "en" else _dash_meaning(found)
    if meaning is None and found[0] == "~":
        if say.language == "ja" and follows(found, f"[{HAN}]") and precedes(found, f"[{HAN}]"):
            return word("to", say)
        return " " if follows(found, r"\S") and not precedes(found, rf"[\w{CJK}]") else None  # it draws out a word
    return None if meaning is None else word(meaning, say) if meaning else " "


@SIGN_RULES.reads(
    r"(?:\^|(?<=[\w)])\*\*|(?<=[\w)] )\*\*) ?"
    r"(\((?:[-+−*/ ]{0,3}(?:\d++|[a-z]\b))++\)|[-−]?(?:\d+(?:\.\d+)?|[A-Za-z]\b|(?<=\d\^)[a-z]+\b))"
)
def _power(found: Match, say: Numerals) -> str | None:
    if not follows(found, rf"[\w)）α-ω{CJK}] ?") or (follows(found, "[a-z]{2} ") and found[0][1].isalpha()):
        return None
    if found[1] in ("2", "3") and say.language != "en":
        return word("²" if found[1] == "2" else "³", say)
    parts = re.findall(r"[\d.]+|\S", re.sub("^[-−]", "~", found[1].strip("()")))
    signs = {"-": "minus", "−": "minus", "+": "+", "*": "×", "/": "÷", "~": "negative"}
    words = [word(signs[one], say) if one in signs else say.number(one) if one[0].isdigit() else one for one in parts]
    power = (" " if say.language == "en" else "").join(map(str.strip, words))
    return _POWER[say.language].format(f"({power})" if say.language == "en" and len(parts) > 2 else power)


@SIGN_RULES.reads(r"[*#]")
def _key(found: Match, say: Numerals) -> str | None:
    if not (follows(found, _KEY_BEFORE) or precedes(found, _KEY_AFTER)):
        return None
    words = word("star" if found[0] == "*" else "hash", say)
    return words.removesuffix("号") if precedes(found, " ?[号號]") else words


@SIGN_RULES.reads(r"\*+")
def _asterisk(found: Match, say: Numerals) -> str | None:
    left = follows(found, rf"[\w)）%²³α-ωΩ!{CJK}]( ?)")
    right = precedes(found, rf"( ?)(?:[\w(（√|α-ω{CJK}]|[-.]\d|(?<= )(?:\.\.|…)|{CURRENCY})")
    if found[0] == "*" and left and right and (left[1] == right[1] or in_sum(found) or _after_equals(found)):
        factor = follows(found, rf"(?:{_BARE}|\w_\w+|\b[A-Z]{{2}}|[)）α-ω{FACTOR}]) ?|\d [a-z]+ ")
        is_shown = factor or precedes(found, _OPERAND) or in_sum(found) or _after_equals(found)
        return word("×", say) if is_shown else None
    if found[0] == "*" and follows(found, r"\b[A-Z]|(?<![\w.$])\d|\w\.\w{2,}\.|\w/"):
        return word("star", say)
    # At one edge of a word it marks a footnote, or emphasis that was never closed.
    ends_word = follows(found, r"\S") and not precedes(found, r"[^\s.,。，]|.\d")
    return " " if ends_word or (not follows(found, r"\S") and precedes(found, rf"[A-Za-z{CJK}]")) else None


@SIGN_RULES.reads(r"(?<=[\d米])x(?=\d)|(?<= )x(?= [$(]?\d| [b-zM]\b| height| width)|×")
def _times(found: Match, say: Numerals) -> str | None:
    factor = rf"\S|(?:[\d)%{FACTOR}比]|\d ?(?:[a-z]{{3,}}s|[cmk]m|[{HAN}]{{1,4}})|base|length|width) "
    if found[0] == "x" and (follows(found, r"(?<![\d.])0|[a-wyz]\d") or not follows(found, factor)):
        return None
    is_size = follows(found, r"(?<![\d.])\d{1,4}(?:\.\d)?") and precedes(found, r"\d{1,4}(?!\d)") and not in_sum(found)
    return " by " if is_size and say.language == "en" and not _after_equals(found) else word("×", say)


@SIGN_RULES.reads(r"(?<=[\d)])//(?=\d)|(?<=[\d)] )//(?= \d)|/(?!/)")
def _slash(found: Match, say: Numerals) -> str | None:
    """It divides only where its terms show that. Otherwise it is named beside a number, and left between words."""
    left, right = follows(found, rf"(?:{_BARE}|{_QUANTITY}|[)）²³π!]) ?(?<!size )"), precedes(found, _OPERAND)
    algebra = rf"(?:[\da-z)]\)|\+[^（）]+）|√\d+|[π!]|{_QUANTITY}|(?![eghlmstw])(?<!\.){_LETTER}(?<![A-MO-Z])[²³]?) ?"
    is_algebra = precedes(found, r" ?(?:\d(?![A-Z])|[(√π]|[Nnx]\b)" if follows(found, algebra) else _DIVISOR)
    top, bottom = follows(found, r"(?<![\d./])(\d{1,9}) "), precedes(found, r" ([1-9]\d{0,8})(?!\.?\d| ?/)")
    comes_out = top and bottom and int(top[1]) > 2 * int(bottom[1]) and not int(top[1]) % int(bottom[1])
    is_sum = in_sum(found) or _after_equals(found) or precedes(found, r" ?(?:sin|cos|tan|log|sqrt)\(")
    after_term = follows(found, r"(?:=[^，。；]*|\([^()]*(?:\d-| - |\+)[^()]+)[)）] ?")
    is_said = follows(found, r"(?:即|就是|[率数案果值][为是]|[a-z]\() ?\d+") and precedes(found, r"(?!0)\d++(?![./%])")
    is_inverse = follows(found, r"(?<![\w./])1") and precedes(found, r"[(（]|[A-Za-z]")
    in_brackets = follows(found, "[)）] ?") and precedes(found, " ?[(（]")
    is_quotient = is_said or is_inverse or comes_out or after_term or in_brackets
    if is_quotient or (is_sum and (right or precedes(found, r" |\w+\("))) or (left and right and is_algebra):
        return word("÷", say)
    after_number = follows(found, rf"(?<![\w./])(?:{NUMBER}%?|[a-z]illion) ?") and precedes(found, r" ?[a-z(（]")
    before_number = precedes(found, r" ?\$?\d") and follows(found, rf"(?:[\d%)）{HAN}]|(?<![\w./])[a-z]{{2,}}) ?")
    if not (before_number or after_number or (follows(found, r"\b(?:and|or|the) ") and precedes(found, " "))):
        return None
    is_list = follows(found, r"\d/[\d.]+") or precedes(found, r"[\d.]+(?:/\d| ?[号路岁级楼])")
    is_date = precedes(found, r"(?:\d\d?/)?(?:19|20)\d\d\b")
    return "、" if is_list and not is_date and say.language != "en" else word("slash", say)


@SIGN_RULES.reads(r"(?<=\d):(?=\d)|(?<=\d ):(?= \d)")
def _colon(found: Match, say: Numerals) -> str:
    is_verse = follows(found, rf"(?:[A-Z][a-z]{{2,}} |{BOOK}|#)\d+")
    leads_in = follows(found, rf"[{HAN}] ?\d+") and precedes(found, r"\d+ ?[+*×] ?\d|0~")
    is_label = follows(found, rf"(?:{NUMBERED}|[A-Z]) ?\d+") or precedes(found, rf"{NUMBER}(?:%|{_MEASURE})")
    is_usual = follows(found, r"\b(?:16|[134])" if say.language == "en" else r"\b\d{1,3} ?") or precedes(found, r"1\b")
    is_ratio = is_score(found) or (not (leads_in or is_label or is_verse) and (in_sum(found) or is_usual))
    return word("score" if is_ratio else "pause", say)


_SHIFT = r"(?= ?(?:\d\d?|[a-z])\b| ?\()"
SIGN_RULES.means(f"<<{_SHIFT}", "<<", after=r"[\w)] ?")
SIGN_RULES.means(f">>>?{_SHIFT}", ">>", after=r"[\w)] ?")
SIGN_RULES.means(r"(?<!\w)__+(?!\w)", "blank")
SIGN_RULES.replace("_+", " ")


@SIGN_RULES.reads(r"[<>](?!=|\w+, ?\w+>)")
def _comparison(found: Match, say: Numerals) -> str | None:
    has_operand = precedes(found, rf" ?(?:{CURRENCY}?[-−]?\.?\d|-\(|\|\w|[α-ω]|{_LETTER}(?![>'])(?! [a-z]{{2}}))")
    is_tight = follows(found, r"(?<![\w<])[a-z]\w*") and precedes(found, r"[a-z]>[a-z]\b|[a-z][\w.]*+(?![<>,:/])")
    is_name = precedes(found, r" [\w-]+\.[a-z]{2,4}\b(?!\()")  # of a file that output is sent to
    is_spaced = follows(found, rf"(?:{_BARE}|\)) ") and precedes(found, rf" [\w(（{HAN}]") and not is_name
    in_tag = follows(found, "[<>]|<[a-z]+" if found[0] == ">" else "[<>]|<[a-z]{2,}")
    return word(found[0], say) if is_spaced or ((has_operand or is_tight) and not in_tag) else None


@SIGN_RULES.reads(r"(★+)(☆*)")
def _stars(found: Match, say: Numerals) -> str:
    full = "" if follows(found, r"\d") else say.cardinal(len(found[1]))
    if say.language != "en":
        return full.replace("二", "两") + "颗星" if say.language == "zh" else full + "つ星"
    return f" {full} star{'s' * (full != 'one')}" + f" out of {say.cardinal(len(found[0]))}" * bool(found[2])


@SIGN_RULES.reads(r"[!！]")
def _factorial(found: Match, say: Numerals) -> str | None:
    number, result = follows(found, r"(?<!\d)\d\d?"), precedes(found, r"=(\d+)")
    if result and found[0] == "!":  # 5!=120, as against 5!=4
        return word("!", say) if number and math.factorial(int(number[0])) == int(result[1]) else None
    is_shown = (
        (precedes(found, " ?-") and _after_equals(found))
        or precedes(found, r" =|(?<=！)=| ?(?:[*×/÷+] ?[\w(.…]|等于|是多少|的值|equals)")
        or follows(found, rf"(?:! ?[=*×/÷+]|{_ASKED}|O\(|[乘除]以|[是为](?= ?n)) ?(?:\w+|\([^()]+\))")
    )
    return word("!", say) if is_shown and follows(found, r"[\d)]|\b[nkmr]") else None


@SIGN_RULES.reads(rf"(π ?)?({UNIT}){WORD_END}")
def _unit_without_number(found: Match, say: Numerals) -> str | None:
    is_shown = found[1] or follows(found, r"\d ?[万亿] ?") or (found[2][-1] in "²³" and len(found[2]) > 2)
    if not is_shown or len(found[2]) == 1 or follows(found, "[A-Za-z]"):
        return None
    name = UNITS[found[2]]
    return "π" * bool(found[1]) + {"en": f" {name.many}", "zh": name.zh, "ja": name.ja}[say.language]


@SIGN_RULES.reads(r"✗")
def _cross(found: Match, say: Numerals) -> str:
    colon = ": " if say.language == "en" else "："
    return word("✗", say).rstrip() + colon * bool(precedes(found, r" ?[^ ,.!?;:)，。！？；：）]"))


@SIGN_RULES.reads(r"(?:(?<=\d)|(?<=\d ))%(?= ?\d+ ?=)|(?<=[\da-z)] )%(?= (?:\d|[b-z]\b))|(?<=\) )%(?= \w)")
@SIGN_RULES.reads(r"\+\+|\+/-|[<>!]=|={1,3}|(?<=\d)\.(?=\d|x\b)|[−+÷≠≤≥±≈√∞²³✓↑↓⟶⌋⌉∅⟮⟯]")
@SIGN_RULES.reads(rf"{any_of(SIGNS)}(?= ?(?:[A-Za-z\d(（{{|α-ψΑ-Ω√∞∅∠⊿⟬¬+−{HAN}]|[-~_]\w|-[∞(]))")
def _unambiguous(found: Match, say: Numerals) -> str | None:
    if found[0] == "==" and follows(found, f"[{CJK}，。；]") and precedes(found, f"[{CJK}，。；！]"):
        return " "  # a highlight
    is_sign = found[0] == "−" and follows(found, "(?:^|[(（,，:：=<>≤≥×÷为是]) ?")
    return word("negative" if is_sign else found[0], say)


SIGN_RULES.reads("[Ⅰ-Ⅻ]")(lambda found, say: say.cardinal(ord(found[0]) - ord("Ⅰ") + 1))


ADDRESS_RULES = Rules()

_ADDRESS_SIGNS = _rows("""
    . | dot | 点 | ドット    ; / | slash | 斜杠 | スラッシュ ; @ | at | at | アット ; - | dash | 杠 | ハイフン
    : | colon | 冒号 | コロン ; = | equals | 等于 | イコール  ; + | plus | 加 | プラス
    _ | underscore | 下划线 | アンダーバー ; % | percent | 百分号 | パーセント ; * | star | 星号 | 米印
    ⟦ ( { | open | 左括号 | 開き括弧 ; ⟧ ) } | close | 右括号 | 閉じ括弧 ; , | comma | 逗号 | カンマ
    ^ | caret | 脱字符 | キャレット ; $ | dollar | 美元符 | ドル ; \\ | backslash | 反斜杠 | バックスラッシュ
""")
_ENDINGS = (
    "com|org|net|edu|gov|info|io|ai|dev|app|co|cn|jp|uk|de|fr|eu|ca|au|tv|xyz"
    "|txt|pdf|docx?|xlsx?|csv|json|ya?ml|toml|md|py|js|html|css|png|jpe?g|mp[34]|wav|zip|exe"
)
_PATH = r"(?:[/?#:][\w./?#:=&%+~@-]*[\w/])?"
_HOST = r"[\w-]+(?:\.[\w-]+)"
_HEX = r"[\dA-Fa-f]{2,4}"  # a group of an IPv6 or MAC address


@ADDRESS_RULES.reads(
    rf"{WORD_START}(?:(?:https?|ftp)://({_HOST}*{_PATH})/?|(?:mailto:)?(\w[\w.%+-]*@{_HOST}+)"
    rf"|(www\.{_HOST}+{_PATH}|\w[\w-]*(?:\.[\w-]+)*\.(?:{_ENDINGS})\b{_PATH})/?"
    r"|10\.\d{4,5}/[\w./-]{5,}\w|0[xb][\dA-Fa-f]+\b)"  # a DOI, and a number in another base
)
@ADDRESS_RULES.reads(rf'(?:(?<![^ ("“])|(?<=[{CJK}])(?=\.(?:{_ENDINGS})\b))\.(?=[A-Za-z])')  # as in .env
@ADDRESS_RULES.reads(rf"{WORD_START}(?:{_HEX}(?::{_HEX}){{4,7}}|(?=\w*\d){_HEX}(?::{_HEX}){{,6}}::\w{{1,4}}){WORD_END}")
@ADDRESS_RULES.reads(r"(?<![vV])(?<!ersion )(?<!版本)\d{1,3}(?:\.(?:\d{1,3}|x\b)){3}(?::\d{2,5})?(?!\.?\d)")
@ADDRESS_RULES.reads(r"[!-~]{,20}⟦[!-~⟦⟧]*(?<![.,:'\x22])")  # a regular expression
def _address(found: Match, say: Numerals) -> str:
    address = re.sub(r"%[\dA-F]{2}", " ", found[found.lastindex or 0]).rstrip("/")
    parts = re.findall(rf"[A-Za-z]+|\d+|{any_of(_ADDRESS_SIGNS)}", address)
    words = (part if part.isalpha() else say.digits(part) or _ADDRESS_SIGNS[part][say.language] for part in parts)
    return re.sub(r" (?=[^ -~])|(?<=[^ -~]) ", "", " ".join(words))


@ADDRESS_RULES.reads(rf"{WORD_START}(?:(?:a-[fz]|A-[FZ]|[01]-9){{2,4}}|a-z|A-Z){WORD_END}")
def _character_ranges(found: Match, say: Numerals) -> str:
    ends = [say.digits(end) or end for end in found[0].replace("-", "")]
    return word("pause", say).join(map(word("to", say).join, zip(ends[::2], ends[1::2], strict=True)))


@ADDRESS_RULES.reads(rf"{WORD_START}(\d(?:\.\d+)?)(?:e(?!0)|E(?=[-+]))\+?(-?)(\d{{1,2}}){WORD_END}")
def _scientific(found: Match, say: Numerals) -> str:
    exponent = word("negative", say).lstrip() * bool(found[2]) + say.number(found[3])
    return say.number(found[1]) + word("×", say) + say.cardinal(10) + _POWER[say.language].format(exponent)


@ADDRESS_RULES.reads(r"\$(?=\d(?![.,]?\d|\w| [mbt]\w*illion))")
def _argument(found: Match, say: Numerals) -> str | None:
    topic = r"(?i:\b(?:argument|parameter|awk|echo|bash|regex)|\{print)|\$\(|参数|变量|脚本|捕获|占位|引数"
    return "dollar " if is_about(found, topic) else None


@ADDRESS_RULES.reads(r"\d*(?:\*{3,20}+[ -]?){1,4}\d{2,}|\d{3,}(?:\*{2,}|[xX]{3,})\d*|(?<=[xX]{3}-)\d+")
def _masked_number(found: Match, say: Numerals) -> str:
    groups = [say.digits(group) for group in re.findall(r"\d+", found[0])]
    return "，".join(groups).replace("一", "幺") if say.language == "zh" else ", ".join(groups)


# Dates, and the fractions and versions that look like them, as Chinese and Japanese both say them.
DATE_RULES = Rules()


@DATE_RULES.reads(r"([12]\d{3})([-/.])(1[0-2]|0?[1-9])\2(3[01]|[12]\d|0?[1-9])(?:(?!\.?\d)|(?=\d\d:\d))[日号]?")
@DATE_RULES.reads(r"((?:19|20)\d\d)([-/])(1[0-2]|0?[1-9])()(?![-/\d])月?")
def _date(found: Match, say: Numerals) -> str | None:
    if holds_minus(found) or (not found[4] and in_sum(found)):
        return None
    year = say.digits(found[1]) if say.language == "zh" else say.number(found[1])
    return f"{year}年{say.number(found[3])}月" + (f"{say.number(found[4])}日" if found[4] else "")


@DATE_RULES.reads(r"(\d\d?)/(\d\d?)(?![/\d])[日号]?")
def _month_and_day(found: Match, say: Numerals) -> str | None:
    is_date = found[0][-1] == "日" or (month_and_day(found) and not precedes(found, "线"))
    return f"{say.number(found[1])}月{say.number(found[2])}日" if is_date else None


@DATE_RULES.reads(r"(\d{1,4})[/⁄](\d{1,5})(?![/\d]|\.\d)")
def _fraction(found: Match, say: Numerals) -> str | None:
    words = say.number(found[2]) + ("分之" if say.language == "zh" else "分の") + say.number(found[1])
    return words if is_fraction(found, int(found[1]), int(found[2])) else None


@DATE_RULES.reads(r"\d+(?:\.\d+){2,}")
def version(found: Match, say: Numerals) -> str:
    parts = (say.digits(part) if part[0] == "0" else say.number(part) for part in found[0].split("."))
    return _POINT[say.language].join(parts)
