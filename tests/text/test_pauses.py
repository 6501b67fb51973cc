import pytest

from cosyvoice import CosyVoiceWarning
from cosyvoice.text import TextFrontend
from cosyvoice.text.written import written_words

FRONTEND = TextFrontend(len)


def script(segments):
    """Texts, each up to a pause, and the pauses."""
    parts = [""]
    for segment in segments:
        parts[-1] += segment.text + " " * segment.is_complete
        if segment.pause is not None:
            parts += [segment.pause, ""]
    return [" ".join(part.split()) if isinstance(part, str) else part for part in parts if str(part).strip()]


def streamed(stream, text, size):
    pieces = (text[start : start + size] for start in range(0, len(text), size))
    return [*(segment for piece in pieces for segment in stream.feed(piece)), *stream.finish()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('Hold on.<break time="700ms"/>Go.', ["Hold on.", 0.7, "Go."]),
        ("It is <break time='1.5s'></break> 7 now", ["It is,", 1.5, "seven now."]),
        ('<break time="1s"/>Hi! <break/><BREAK strength="strong">', [1.0, "Hi!", 0.5, 0.8]),
        ('Go <break strength="none"/> on. <break time="0s"/> Now.', ["Go on.", 0.0, "Now."]),
        ('你好<break time="2s"/>世界。', ["你好，", 2.0, "世界。"]),
        ('**Stop <break time="1s"/> now**', ["Stop,", 1.0, "now."]),
        ("# Title\nOne. Two\nmore.\n\n\n🙂\n\nThree.\n\n", ["Title.", 0.9, "One. Two more.", 0.9, "Three."]),
        ('\n\nOne.\n\n<break time="3s"/>\n\nTwo.', ["One.", 3.0, "Two."]),
    ],
)
def test_pauses_are_the_same_however_the_text_arrives(text, expected):
    assert script(FRONTEND.segments(text, paragraph_pause=0.9)) == expected
    for size in (1, 3, 1000):
        for stream in (FRONTEND.sentence_stream, FRONTEND.word_stream):
            assert script(streamed(stream(paragraph_pause=0.9), text, size)) == expected


def test_paragraphs_have_no_pause_unless_asked():
    assert script(FRONTEND.segments("# Title\nOne.\n\nTwo.")) == ["Title. One. Two."]


@pytest.mark.parametrize(
    ("attribute", "seconds", "warning"),
    [
        ('time="99s"', 10, "limit of 10 s"),
        ('time="soon"', 0.5, "cannot be read"),
        ('time="-1s"', 0.5, "700ms"),
        ('strength="big"', 0.5, "cannot be read"),
    ],
)
def test_a_faulty_break_warns_and_loses_no_words(attribute, seconds, warning):
    with pytest.warns(CosyVoiceWarning, match=warning) as caught:
        assert script(FRONTEND.segments(f"One. <break {attribute}/> Two.")) == ["One.", seconds, "Two."]
    assert attribute.split('"')[1] not in str(caught[0].message)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It costs $12, or $13.", "It|costs|$12,=twelve dollars|or|$13.=thirteen dollars"),
        ("On March 3, 2024 we **won** 🙂", "On|March|3,=third|2024=twenty twenty four|we|won 🙂=won"),
        ("Go <strong>now</strong>. [laughter] Two + two", "Go|now.|[laughter]|Two|+=plus|two"),
        ("他说：“2024年好。”", "他|说：|“2024=二零二四|年|好。”"),
        ("用iPhone 15吧", "用|iPhone|15=十五|吧"),
    ],
)
def test_words_are_as_written_and_know_what_is_said_for_them(text, expected):
    def letters(one):
        return "".join(filter(str.isalnum, one))

    wanted = [(word.partition("=")[0], letters(word.rpartition("=")[2])) for word in expected.split("|")]
    for segments in (FRONTEND.segments(text), streamed(FRONTEND.word_stream(), text, 2)):
        words = written_words(word for segment in segments for word in segment.words)
        assert [(word.source.strip(), letters(word.text)) for word in words] == wanted
