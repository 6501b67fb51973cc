import random

import pytest

from cosyvoice.text import MAX_TOKENS, TextFrontend
from tests.text.readings import READINGS, UNCHANGED
from tests.text.support import (
    CASES,
    assert_cutting_changes_nothing,
    count_bytes,
    count_words,
    cut_up,
    drain,
    utterances,
)

TEXTS = [case["text"] for case in CASES] + [written for written, _ in READINGS] + UNCHANGED


def released(stream, piece):
    return [item.text for item in stream.feed(piece)]


def test_one_character_at_a_time(frontend):
    for text in TEXTS:
        assert_cutting_changes_nothing(frontend, text, list(text))


@pytest.mark.parametrize("seed", range(30))
def test_documents_cut_at_random(seed):
    rng = random.Random(seed)
    text = "".join(rng.choice(TEXTS) + rng.choice([" ", "", "\n", "\r\n\r\n"]) for _ in range(6))
    assert_cutting_changes_nothing(TextFrontend(count_bytes), text, cut_up(text, rng))


@pytest.mark.parametrize("phrase", ["and then we saw 12 more, ", "over 3.5 km of road ", "然后走了12公里"])
def test_a_sentence_that_never_ends(frontend, phrase):
    text = phrase * (1200 // len(phrase))
    assert_cutting_changes_nothing(frontend, text, cut_up(text, random.Random(0), longest=20))
    assert released(frontend.sentence_stream(), text)


def test_pronunciations_span_pieces():
    frontend = TextFrontend(count_words, {"New York": "the city", "重庆市": "山城"})
    text = "We left New York for New Yorkers and New Jersey. 我们到了重庆市和重庆。"
    assert_cutting_changes_nothing(frontend, text, list(text))
    assert "left the city for New Yorkers" in utterances(drain(frontend.word_stream(), text))[0]


@pytest.mark.parametrize(
    "sentence",
    [
        "Hello there. ",
        "Hello there!",
        "你好。",
        "“你好。”大",
        "It costs $5. ",
        "2 * 3 < 7 & so on. ",
        "It is late.\n",
        "# Hello!\n",
    ],
)
def test_a_sentence_does_not_wait_for_the_next(frontend, sentence):
    assert len(released(frontend.sentence_stream(), sentence)) == 1


@pytest.mark.parametrize(
    "beginning", ["It is 3.", "Ask Dr. ", "See example.", "In the U.S. ", "“你好。", "1. ", "It was\n"]
)
def test_a_mark_that_may_end_no_sentence_waits(frontend, beginning):
    assert not released(frontend.sentence_stream(), beginning)


@pytest.mark.parametrize(
    "sentence", ['"Go!" she said.', '"Go." she said.', "'Go!' he cried.", '"Who?" Mary asked.', "“走吧。”她笑着说。"]
)
def test_a_quotation_and_its_speaker_are_one_sentence(frontend, sentence):
    segments = drain(frontend.sentence_stream(), sentence + ' "No." Then he left.')
    assert [segment.text for segment in segments] == [sentence, '"No."', "Then he left."]


def test_plain_words_are_released_once_complete(frontend):
    stream = frontend.word_stream()
    assert released(stream, "Hel") == []
    assert released(stream, "lo, ") == ["Hello,"]
    assert released(stream, "my friend") == [" my"]
    assert released(stream, ". ") == [" friend."]
    assert released(frontend.word_stream(), "今天天气") == ["今", "天", "天"]


def test_a_number_waits_for_the_words_that_decide_its_reading(frontend):
    stream = frontend.word_stream()
    assert released(stream, "They say it costs $2 ") == ["They", " say", " it", " costs"]
    assert released(stream, "million ") == []
    assert released(stream, "to build one ") == [" two million dollars", " to", " build", " one"]


def test_utterances_end_at_a_sentence_end_near_the_bound(frontend):
    sentence = "This sentence has just nine words and a stop."
    spans = drain(frontend.word_stream(), cut_up(" ".join([sentence] * 14), random.Random(0)))
    assert utterances(spans) == [" ".join([sentence] * count) for count in (6, 6, 2)]


def test_an_utterance_is_ended_by_force_without_one(frontend):
    texts = utterances(drain(frontend.word_stream(), ["word "] * 250))
    assert len(texts) == 3
    assert all(count_words(text) <= MAX_TOKENS and text[-1] in ",." for text in texts)


def test_spans_keep_the_wording_without_its_markup(frontend):
    text = "It costs **$5** today. 共３个。"
    assert "".join(span.source for span in drain(frontend.word_stream(), text)) == "It costs $5 today. 共３个。"


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("Please hold the line.Your order is ready.", 2),
        ("It is 42.Thanks, Anna.I agree.", 3),
        ('She said "go."Then we left.', 2),
        ("Ask Mr.Smith or john.Smith@example.com.", 1),
        ("Use pd.DataFrame, nn.Linear(3) or www.Example.com.", 1),
    ],
)
def test_sentences_with_no_space_between_them(frontend, text, count):
    assert len(drain(frontend.sentence_stream(), text)) == count
    assert_cutting_changes_nothing(frontend, text, list(text))


@pytest.mark.parametrize(
    "text", ["Hold on.", "**Hold on.**", "**Hold on.", 'Say "go."', "“你好。", "Is it 3?", "Well…"]
)
def test_text_that_ends_like_a_sentence(frontend, text):
    stream = frontend.sentence_stream()
    assert not released(stream, text) and stream.splitter.looks_complete
    assert [*stream.flush()] == drain(frontend.sentence_stream(), text.replace("*", ""))


@pytest.mark.parametrize("text", ["It is 3.", "It costs $5.", "Ask Dr.", "Use e.", "See www.example.", "Hold on"])
def test_text_that_may_go_on(frontend, text):
    stream = frontend.sentence_stream()
    assert not released(stream, text) and not stream.splitter.looks_complete and [*stream.flush()]


@pytest.mark.parametrize("kind", ["sentence_stream", "word_stream"])
def test_a_flush_at_any_place_loses_no_letter_and_speaks_no_markup(frontend, kind):
    text = '<think>One. Two.</think>See [this](http://a.b/c) now [breath] <break time="1s"/>or <!-- no. -->never.'
    for cut in range(len(text)):
        stream = getattr(frontend, kind)()
        parts = [*stream.feed(text[:cut]), *stream.flush(), *drain(stream, [text[cut:]])]
        assert "".join(filter(str.isalpha, "".join(part.text for part in parts))) == "Seethisnowbreathornever", cut


@pytest.mark.parametrize(
    ("clause", "rest"),
    [
        ("Thank you for calling today,", " we have looked into your order and it will be with you soon."),
        ("收到您寄来的生日礼物，", "那份意外的惊喜让我心中充满了快乐。"),
    ],
)
def test_only_a_long_first_sentence_starts_at_its_clause(frontend, clause, rest):
    text = f"{clause}{rest} {clause}{rest}"
    for pieces in ([text], text):
        texts = [segment.text for segment in drain(frontend.sentence_stream(is_hurried=True), pieces)]
        assert texts == [clause, rest.strip(), clause + rest]
    assert len(drain(frontend.sentence_stream(is_hurried=True), clause + rest[-6:])) == 1
