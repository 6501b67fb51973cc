import random
import textwrap
import unicodedata

import pytest

from cosyvoice.text import CONTROL_TAGS, MAX_TOKENS, Segment, TextFrontend
from tests.text.support import count_bytes, count_words, drain, spoken_words, utterances

DOCUMENT = """\
# The café

We opened on March 3, 1998 with 12 chairs and a kettle that Dr. Quill had brought over from Lisbon. It's still there.

- Tea costs $2.50
- Cake costs 15% more

店里一共有128个座位。ガイドは2人です。
"""
VARIANTS = {
    "bom": "\ufeff" + DOCUMENT,
    "crlf": DOCUMENT.replace("\n", "\r\n"),
    "cr": DOCUMENT.replace("\n", "\r"),
    "no final newline": DOCUMENT.rstrip(),
    "end-of-file mark": DOCUMENT + "\x1a",
    "trailing spaces": DOCUMENT.replace("\n", " \t\n"),
    "indented": textwrap.indent(DOCUMENT, "    "),
    "more blank lines": "\n\n" + DOCUMENT.replace("\n\n", "\n\n\n\n"),
    "no-break spaces": DOCUMENT.replace(" ", "\xa0"),
    "double spaces": DOCUMENT.replace(" ", "  "),
    "zero-width": "\u200b".join(DOCUMENT),
    "terminal colours": "\x1b[1;32m" + DOCUMENT.replace(" ", "\x1b[0m "),
    "soft hyphens": DOCUMENT.replace("tt", "t\xadt"),
    "decomposed": unicodedata.normalize("NFD", DOCUMENT),
    "wrapped": "\n".join(textwrap.fill(line, 64) for line in DOCUMENT.splitlines()),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_of_a_file_give_the_same_segments(frontend, name):
    assert list(frontend.segments(VARIANTS[name])) == list(frontend.segments(DOCUMENT))


def test_a_segment_keeps_its_wording_and_ends_in_punctuation(frontend):
    assert list(frontend.segments("It costs $5")) == [Segment("It costs five dollars.", "It costs $5")]
    assert list(frontend.segments("共３个")) == [Segment("共三个。", "共３个")]


def test_sentences_are_packed_and_a_short_last_one_is_joined(frontend):
    sentence = "This sentence has just nine words and a stop. "
    assert [count_words(segment.text) for segment in frontend.segments(sentence * 20)] == [80, 80, 40]
    assert [count_words(segment.text) for segment in frontend.segments(sentence * 17)] == [80, 90]


def test_a_long_sentence_is_cut_at_commas():
    clause = "we walked along the river for a while"
    segments = list(TextFrontend(count_bytes).segments(", ".join([clause] * 6) + "."))
    assert [segment.text for segment in segments] == [f"{clause}, {clause}{mark}" for mark in ",,."]


def test_the_first_segment_of_a_book_needs_only_its_beginning():
    counted = []
    frontend = TextFrontend(lambda text: counted.append(text) or count_words(text))
    book = "It was a long and quiet day. " * 100_000
    for items in (frontend.segments(book), frontend.sentence_stream().feed(book), frontend.word_stream().feed(book)):
        assert next(items).text.startswith("It")
    assert len(counted) < 300


# What is written, and the part of its reading that must stay in one segment.
ENGLISH_PARTS = {
    **dict.fromkeys(["the", "river", "and", "walking", "extraordinarily", "with"], ""),
    "U.S.A.": "U.S.A.",
    **{tag: tag for tag in CONTROL_TAGS if tag.startswith("[")},
    "48,312 people": "forty eight thousand three hundred and twelve",
    "3.14 kg": "three point one four kilograms",
    "$2.50": "two dollars and fifty cents",
    "Dr. Quill": "Doctor Quill",
}
CHINESE_PARTS = {
    **dict.fromkeys(["我们", "沿着河边", "慢慢地走"], ""),
    "[breath]": "[breath]",
    "共1,250,000名": "一百二十五万",
    "涨17.5%": "百分之十七点五",
}


@pytest.mark.parametrize("count_tokens", [count_bytes, count_words])
@pytest.mark.parametrize("seed", range(20))
def test_segments_are_bounded_and_lose_or_break_nothing(seed, count_tokens):
    rng = random.Random(seed)
    parts, gaps = (ENGLISH_PARTS, [" ", ", ", "! "]) if seed % 2 else (CHINESE_PARTS, ["", "，", "。"])
    language = "en" if seed % 2 else "zh"
    chosen = rng.choices(list(parts), k=300)
    weights = [50, rng.choice([0, 5]), rng.choice([0, 2])]
    text = "".join(part + rng.choices(gaps, weights)[0] for part in chosen)
    frontend = TextFrontend(count_tokens)
    segments = list(frontend.segments(text, language))
    assert "".join(segment.source for segment in segments).replace(" ", "") == text.replace(" ", "")
    expected = spoken_words(" ".join(frontend.normalize(part, language) for part in chosen))
    for texts in ([segment.text for segment in segments], utterances(drain(frontend.word_stream(language), [text]))):
        assert max(map(count_tokens, texts)) <= MAX_TOKENS
        assert spoken_words(" ".join(texts)) == expected
        for written, spoken in parts.items():
            assert not spoken or sum(text.count(spoken) for text in texts) == chosen.count(written), spoken


@pytest.mark.parametrize(
    ("text", "word", "count"),
    [
        ("7" * 5000, "seven", 5000),
        ("共" + "7" * 2000, "七", 2000),
        ("q" * 3000, "q", 3000),
        ("好" * 2000, "好", 2000),
        ("ก" * 2000, "ก", 2000),
        ("[quick_breath]" * 300, "[quick_breath]", 300),
        ("q" + "\u0334" * 1000, "q", 1),
        ("q" + "," * 2000 + "q", "q", 2),
        ("https://example.com/" + "q/" * 1000, "q", 1000),
        ("7-" * 1000, "seven", 1000),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_the_bound_holds_for_text_with_nowhere_to_cut(text, word, count):
    frontend = TextFrontend(count_bytes)
    segments = [segment.text for segment in frontend.segments(text)]
    for texts in (segments, utterances(drain(frontend.word_stream(), [text]))):
        assert max(map(count_bytes, texts)) <= MAX_TOKENS
        assert sum(text.count(word) for text in texts) == count


def test_any_characters_are_accepted():
    rng = random.Random(0)
    alphabet = "0123456789" * 3 + " .,:;-/+$%¥°'\"()[]<>*_#@&=~^|\\!?\n\r。，年第个のｶﾞ한éKMakms٣²½①\ud800\x00🎉"
    frontend = TextFrontend(count_bytes)
    for _ in range(1500):
        text = "".join(rng.choices(alphabet, k=rng.randint(1, 30)))
        for segment in frontend.segments(text, rng.choice([None, "en", "zh", "ja"])):
            assert 0 < count_bytes(segment.text) <= MAX_TOKENS


def test_colour_codes_cut_anywhere_and_curly_apostrophes(frontend):
    stream = frontend.sentence_stream()
    found = [segment for character in "It’s \x1b[1;32m5\x1b[0m cats" for segment in stream.feed(character)]
    assert [segment.text for segment in (*found, *stream.finish())] == ["It's five cats."]


@pytest.mark.parametrize("mark", "-*#>")
def test_a_rule_of_marks_before_a_sentence_is_read_at_once(frontend, mark):
    assert frontend.normalize(mark * 60 + " Original message. Hello.").endswith("Original message. Hello.")
