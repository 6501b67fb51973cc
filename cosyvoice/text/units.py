"""The names of units and currencies."""

from typing import NamedTuple

from cosyvoice.text.rule import any_of


class Name(NamedTuple):
    one: str
    many: str
    zh: str
    ja: str


def _table(text: str) -> dict[str, Name]:
    """Rows are `symbols | English | Chinese | Japanese`. The plural adds an s, unless it follows a slash."""
    names: dict[str, Name] = {}
    for row in text.strip().splitlines():
        symbols, english, chinese, japanese = (cell.strip() for cell in row.split("|"))
        one, _, many = english.partition("/")
        names |= dict.fromkeys(symbols.split(), Name(one, many or one + "s", chinese, japanese))
    return names


UNITS = _table("""
    km KM | kilometer | 公里 | キロメートル
    m | meter | 米 | メートル
    cm | centimeter | 厘米 | センチメートル
    mm | millimeter | 毫米 | ミリメートル
    μm µm | micrometer | 微米 | マイクロメートル
    nm | nanometer | 纳米 | ナノメートル
    mi | mile | 英里 | マイル
    yd | yard | 码 | ヤード
    ft | foot/feet | 英尺 | フィート
    km² km2 | square kilometer | 平方公里 | 平方キロメートル
    m² m2 sqm | square meter | 平方米 | 平方メートル
    cm² cm2 | square centimeter | 平方厘米 | 平方センチメートル
    ft² sqft | square foot/square feet | 平方英尺 | 平方フィート
    m³ m3 | cubic meter | 立方米 | 立方メートル
    cm³ cm3 | cubic centimeter | 立方厘米 | 立方センチメートル
    L l | liter | 升 | リットル
    ml mL | milliliter | 毫升 | ミリリットル
    dL dl | deciliter | 分升 | デシリットル
    gal | gallon | 加仑 | ガロン
    tsp | teaspoon | 茶匙 | ティースプーン
    tbsp Tbsp | tablespoon | 汤匙 | テーブルスプーン
    t | ton | 吨 | トン
    kg Kg KG kgs | kilogram | 千克 | キログラム
    g | gram | 克 | グラム
    mg | milligram | 毫克 | ミリグラム
    μg µg mcg | microgram | 微克 | マイクログラム
    lb lbs | pound | 磅 | ポンド
    oz | ounce | 盎司 | オンス
    mmol | millimole | 毫摩尔 | ミリモル
    yr yrs | year | 年 | 年
    h hr hrs | hour | 小时 | 時間
    min mins | minute | 分钟 | 分
    s sec secs | second | 秒 | 秒
    ms | millisecond | 毫秒 | ミリ秒
    μs µs | microsecond | 微秒 | マイクロ秒
    ns | nanosecond | 纳秒 | ナノ秒
    mph | mile per hour/miles per hour | 英里每小时 | マイル毎時
    kph kmh | kilometer per hour/kilometers per hour | 公里每小时 | キロメートル毎時
    rpm | revolution per minute/revolutions per minute | 转每分钟 | 回転毎分
    bpm | beat per minute/beats per minute | 次每分钟 | 拍毎分
    fps | frame per second/frames per second | 帧每秒 | フレーム毎秒
    °C ºC | degree Celsius/degrees Celsius | 摄氏度 | 度
    °F ºF | degree Fahrenheit/degrees Fahrenheit | 华氏度 | 度ファーレンハイト
    ° | degree | 度 | 度
    Hz | hertz/hertz | 赫兹 | ヘルツ
    kHz KHz | kilohertz/kilohertz | 千赫兹 | キロヘルツ
    MHz | megahertz/megahertz | 兆赫兹 | メガヘルツ
    GHz | gigahertz/gigahertz | 吉赫兹 | ギガヘルツ
    V | volt | 伏 | ボルト
    kV | kilovolt | 千伏 | キロボルト
    mA | milliamp | 毫安 | ミリアンペア
    mAh | milliamp hour | 毫安时 | ミリアンペアアワー
    W | watt | 瓦 | ワット
    kW KW kw | kilowatt | 千瓦 | キロワット
    MW | megawatt | 兆瓦 | メガワット
    GW | gigawatt | 吉瓦 | ギガワット
    Wh | watt hour | 瓦时 | ワット時
    kWh kwh | kilowatt hour | 千瓦时 | キロワット時
    Ω | ohm | 欧姆 | オーム
    hp | horsepower/horsepower | 马力 | 馬力
    cal | calorie | 卡路里 | カロリー
    kcal | kilocalorie | 千卡 | キロカロリー
    kJ | kilojoule | 千焦 | キロジュール
    Pa | pascal | 帕 | パスカル
    hPa | hectopascal | 百帕 | ヘクトパスカル
    kPa | kilopascal | 千帕 | キロパスカル
    MPa | megapascal | 兆帕 | メガパスカル
    mmHg | millimeter of mercury/millimeters of mercury | 毫米汞柱 | 水銀柱ミリメートル
    dB | decibel | 分贝 | デシベル
    KB kB | kilobyte | KB | キロバイト
    MB | megabyte | MB | メガバイト
    GB | gigabyte | GB | ギガバイト
    TB | terabyte | TB | テラバイト
    kbps Kbps | kilobit per second/kilobits per second | 千比特每秒 | キロビット毎秒
    Mbps | megabit per second/megabits per second | 兆比特每秒 | メガビット毎秒
    Gbps | gigabit per second/gigabits per second | 吉比特每秒 | ギガビット毎秒
    px | pixel | 像素 | ピクセル
    % | percent/percent | % | パーセント
    ‰ | per mille/per mille | ‰ | パーミル
    ¢ | cent | 美分 | セント
""")
CURRENCIES = _table("""
    $ US$ USD | dollar | 美元 | ドル
    HK$ HKD | Hong Kong dollar | 港元 | 香港ドル
    A$ AUD | Australian dollar | 澳元 | 豪ドル
    C$ CAD | Canadian dollar | 加元 | カナダドル
    NT$ | Taiwan dollar | 新台币 | 台湾ドル
    € EUR | euro | 欧元 | ユーロ
    £ GBP | pound | 英镑 | ポンド
    ¥ | yen/yen | 元 | 円
    JPY | yen/yen | 日元 | 円
    RMB CNY | yuan/yuan | 元 | 元
    ₩ KRW | won/won | 韩元 | ウォン
    ₹ INR | rupee | 卢比 | ルピー
    ₽ | ruble | 卢布 | ルーブル
""")
UNIT = any_of(UNITS)
CURRENCY = any_of(CURRENCIES)
