"""Word lists: what tells English from its neighbours, and which full stops end no sentence."""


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

MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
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
SAYING = _words("""
    said says asked asks replied answered cried shouted yelled called whispered muttered exclaimed added
""")
