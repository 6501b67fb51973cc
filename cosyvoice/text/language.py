"""Which language a sentence, or a number within it, is in, and the word lists that tell."""

import re
from dataclasses import dataclass

from cosyvoice.errors import InputError
from cosyvoice.text.characters import CJK, HAN, KANA, LATIN


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


ENGLISH = _words("""
    the and you your yours that this these those with from have has had are were been being it it's its he she they
    them their there his our him who what when where which why how not but or if than then would could should can can't
    don't doesn't didn't isn't i'm i'll i've we're you're that's let's does did about after before between into only
    just more most some any each every many much very please thanks thank hello yes say says said get got make take
    took give go went see need want know use call costs cost paid pay buy bought sold weighs add out up off down around
    until since during under through now today tomorrow yesterday next first year years day days week weeks month months
    hours time times people number room chapter step price one two three new old left right here
    won lost ran came met made found spent sent built read wrote ate drank kept held gave saw told needs takes wait
    press turn set open close order code total item items dollars cents miles feet inches cup cups seconds percent
    let solve find answer sum equals plus minus
""")
# Too weak to outweigh a sign of another language, but enough where there is none.
_EVERYDAY = _words("""
    account address adult age amount apple area arrival arrive average bag balance bank base bed big bill billion bird
    block board boil bottle box boy bring budget build business button byte car card case cash cat change charge child
    children city class click coin copy count credit current customer date december deliver department deposit dial
    discount dog dollar door drink drive due egg email end enter error exit february fee feel file fine floor flour free
    friend game gate gift girl goal good group guest half help high hold home hour house income input invoice issue
    january job july june key kid large last late lbs lesson level like limit line link list live load loan look loss
    love lunch mail man march member men message mile million minute mix model module money move mph name net node note
    october offer onion option output pack page paper part pass passenger pen per phone pick piece place plan plant
    platform player point pound print product profit question range rate refund request result return revenue review
    road round rule run sale salt save score second section select send server service size slice small star start state
    status stay stop store student sugar table task tax tbsp team tell term test text tip track train travel try tsp
    type unit update user value version view visit visitor volume vote walk water win women word work worker write
    cos lim log litre liter sqrt implies const int kubectl echo sudo
""")
# English, but also common words of other languages.
MAYBE_ENGLISH = _words("a i in is of to on at for by we my me so no do an am as be was will all her over also us")
NOT_ENGLISH = _words("""
    der das dem des ein eine einen einem einer und ist sind nicht ich du sie es wir ihr mit von zu zum zur im auf für
    aus bei nach vor über auch noch nur sich wird werden wurde wurden habe haben hatte gibt kostet kosten heute morgen
    gestern bitte etwa mehr oder aber wie mein meine seit bis sein kann kommt kommen waren beginnt dauert beträgt wiegt
    le la les un une et sont ont je il elle nous vous ils elles de au aux dans sur avec pas que qui ce cette ces mon mes
    ses ne en à été être avons avez ans heures mais ou où très coûte depuis chez environ bonjour merci voici prix jours
    cela prend faut peut tout tous deux trois semaines mois fois vers après avant leur leurs notre votre
    fait suis sommes personnes enfants
    el los las una unos unas y del al por para se su sus lo más está están tengo tiene tienen tenemos cuesta años días
    horas como pero muy este esta fue hoy hola gracias somos desde hasta cada personas precio necesito quiero minutos
    ayer mañana también entre sobre todos meses veces nuestro nuestra libros kilómetros
    gli di che è sono della delle dei nel nella alla alle hanno abbiamo anni più questo questa ci da giorni persone
    uma na ao não são tem tenho custa anos foi você eu às é reais pessoas
    het een zijn ik niet voor dat heb heeft hij zij wij jaar uur kost naar
    och att är jag det på har inte ett som år og ikke jeg koster kostar
    się nie jest że w z ze mam jsem jsou jsme má ve bir bu için ile çok
    yang ini itu saya dengan untuk tidak dari ke adalah tahun orang harga
    và của là có tôi không một ja ei oli että olen az egy és nem și în cu sunt ang ng mga
""")
# Common in other languages, and possible in English.
MAYBE_NOT_ENGLISH = _words("""
    die den er um war hat alt est ma pour plus par hay soy son con sin dos ha ho ore costa os em van op till var dan ada
""")
NAME_PARTICLES = _words("de del della di da do dos du des la le les el al van von der den y e zu ten")
# German writes these with a capital, so they would pass for names.
GERMAN_NOUNS = _words("""
    Uhr Jahr Jahre Jahren Tage Tagen Wochen Monate Stunden Minuten Sekunden Prozent Millionen Leute Menschen Personen
    Kinder Zimmer Seite Preis Kapitel Nummer Januar Februar März Mai Juni Juli Oktober Dezember
""")
# English for all their accents.
LOANWORDS = _words("""
    café cafés résumé résumés naïve fiancé fiancée cliché crème brûlée entrée entrées jalapeño jalapeños piñata façade
    décor déjà sauté sautéed purée soufflé crêpe crêpes éclair éclairs rosé pâté touché protégé
""")

_MONTHS = "January February March April May June July August September October November December"
MONTHS = tuple(_MONTHS.split())
SHORT_MONTHS = _words("Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec")

# Something always follows these.
LEADING_ABBREVIATIONS = _words("""
    mr mrs prof mt vs e.g i.e cf approx capt lt sgt hon messrs mme mlle sra srta dra z.b d.h bzw ggf nr tel p.ex
""")
# These may also end a sentence.
OTHER_ABBREVIATIONS = _words("""
    dr st ms etc inc ltd co corp jr sr ave rd blvd apt dept est al ph.d ft oz lb lbs hr hrs min tsp tbsp ca usw sq
""") | {month.lower() for month in SHORT_MONTHS}
# These are plain words as well, so they count only with a capital, and only before a name or a number.
TITLES = _words("Gen Gov Sen Rep Rev Col Pres")
NUMBER_LABELS = _words("No Nos Fig Vol Ch Sec Art Eq Ext ext pp p c")
SENTENCE_OPENERS = (ENGLISH | MAYBE_ENGLISH | _words("however meanwhile still yet nobody everyone")) - {"new", "old"}
SAYING = _words("said says asked asks replied answered cried shouted yelled called whispered muttered exclaimed added")


OTHER = "other"
UNSURE = "unsure"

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
_MAYBE_ENGLISH_SPELLING = re.compile(
    r"th|sh|ght|ea[cdkmprt]|oo[klmt]|spoon|ee[dkpt]|(?:[aeo]y|[lrt]y|[eo]w|ck|tion|ment|[ae]nce|ure)s?$|'(?:d|ll|ve|re)$"
)
_ENGLISH_NOTATION = re.compile(r"\d(?:st|nd|rd|th| ?[AaPp]\.?[Mm])\b|[$£][\d,]+(?:\.\d\d)?(?![.,]?\d)| = ")
# As against a name, a unit or an identifier, which belong to no language.
_ORDINARY_WORD = re.compile(rf"(?<!\S)[a-zß-ÿ]{{3,}}(?![\w(])|^\W*[A-Z][{LATIN}]+ \d+ [A-Z][a-zß-ÿ]{{3}}")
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
    may_be_english: bool = False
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
        if len(word) == 1 and self.han:  # a variable
            return
        is_name = token != word and not (is_first and token == word.capitalize())
        self.may_be_english |= bool({word, word.removesuffix("s")} & _EVERYDAY or _MAYBE_ENGLISH_SPELLING.search(word))
        if token != word and self.before_particles is not None:  # "Leonardo da Vinci" is a name in any language
            self.foreign = self.before_particles + (self.foreign - self.before_particles) * 0.2
        if token != word or word not in NAME_PARTICLES:
            self.before_particles = self.foreign if token != word and word not in NOT_ENGLISH else None
        self.latin += 2 if word in ENGLISH or token in MAYBE_ENGLISH else 0.5 if token != word else 1
        if word in ENGLISH:
            self.english += 0.2 if is_name else 1
        elif word in MAYBE_ENGLISH or _ENGLISH_SPELLING.search(word):
            self.english += 0.15 if word in ("a", "in") else 0.3  # these two are everywhere
        elif token in ("Al", "El", "La", "Le", "Los", "Las", "De", "Di", "Da", "Del"):  # as likely to begin a name
            self.foreign += 0.25 * is_first
        elif len(word) == 1 and word.isascii():  # a variable, as often as not
            self.has_weak_sign |= word in NOT_ENGLISH
        elif not is_name and (word in NOT_ENGLISH or _ELISION.match(word)):
            self.foreign += 1
        elif token in GERMAN_NOUNS or (not is_name and _FOREIGN_SPELLING.search(word)):
            self.foreign += 0.7
        elif not is_name and word in MAYBE_NOT_ENGLISH:
            self.foreign += 0.25
        elif not word.isascii() and word not in LOANWORDS:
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

    def verdict(self, previous: str | None, unsure: str) -> str:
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
        if previous in ("zh", "ja") and not self.english and self.latin <= 1:
            return previous
        return "en" if self.english >= 0.2 or self.may_be_english or previous == "en" else unsure


def detect(text: str, previous: str | None, unsure: str = "en") -> tuple[str, bool]:
    """A sentence's language, and whether it is settled: reading stops there, so no further text can change it.

    `unsure` is the answer for words in the Latin script that nothing shows to be English or not.
    """
    evidence = _Evidence(may_be_english=bool(_ENGLISH_NOTATION.search(text) or not _ORDINARY_WORD.search(text)))
    for index, token in enumerate(_TOKEN.finditer(text)):
        evidence.add(token.lastgroup, token[0], is_first=index == 0)
        if evidence.is_decisive():
            return evidence.verdict(previous, unsure), True
    return evidence.verdict(previous, unsure), False


def language_at(text: str, position: int, sentence_language: str) -> str:
    """A number in the middle of a phrase of another language goes with that phrase."""
    before, after = text[max(position - 60, 0) : position], text[position : position + 60]
    if sentence_language == "en":
        left = re.search(rf"([{CJK}]+) ?[!-~]*$", before)
        right = re.match(rf"[!-~°¥]*( ?)([{CJK}]{{1,3}}|[，。；])", after)
        if right and (left or (not right[1] and after[0].isdigit() and right[2].isalpha())):
            return "ja" if re.search(f"[{KANA}]", (left[1] if left else "") + right[2]) else "zh"
    elif sentence_language != OTHER and not re.match(rf"[!-~]* ?[{CJK}]", after):
        left = _ENGLISH_BEFORE.search(before)
        if left and any(word in ENGLISH or word == "is" for word in left[0].lower().split()):
            return "en"
    return sentence_language


def _encodes(character: str, encoding: str) -> bool:
    return bool(character.encode(encoding, errors="ignore"))
