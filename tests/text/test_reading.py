import random
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from cosyvoice.errors import CosyVoiceWarning, InputError
from cosyvoice.text import CONTROL_TAGS, Segment, TextFrontend, check_language, is_speakable
from tests.text.readings import READINGS, UNCHANGED
from tests.text.support import CASES, assert_cutting_changes_nothing, count_bytes, count_words, cut_up, drain


def fold(text):
    return re.sub(r"\s+", " ", text.lower().replace("-", " "))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_labelled_case(case):
    spoken = fold(" ".join(segment.text for segment in TextFrontend(count_bytes).segments(case["text"])))
    for spellings in case["must"]:
        assert any(fold(spelling) in spoken for spelling in spellings), spoken
    assert not [form for form in case["must_not"] if fold(form) in spoken]


@pytest.mark.parametrize(("written", "spoken"), READINGS)
def test_reading(frontend, written, spoken):
    assert frontend.normalize(written) == spoken


@pytest.mark.parametrize("text", UNCHANGED)
def test_plain_words_and_other_languages_are_left_alone(frontend, text):
    assert frontend.normalize(text) == text


def value_of(words):
    """Parse a spelled number, in any of the three languages."""
    small = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
    values = {word: i for i, word in enumerate(f"{small} seventeen eighteen nineteen".split())}
    tens = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
    values |= dict(zip(tens, range(20, 100, 10), strict=True))
    values |= {character: i for i, character in enumerate("零一二三四五六七八九")} | {"两": 2, "and": 0}
    factors = {"hundred": 100, "十": 10, "百": 100, "千": 1000}
    scales = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "万": 10**4, "亿": 10**8, "億": 10**8}
    total = group = digit = 0
    for word in re.findall(r"[a-z]+|\S", words):
        if word in scales:
            total, group, digit = total + (group + digit) * scales[word], 0, 0
        elif word in factors:
            group, digit = group + (digit or 1) * factors[word], 0
        else:
            digit += values[word]
    return total + group + digit


@pytest.mark.parametrize("language", ["en", "zh", "ja"])
def test_a_spelled_number_has_the_written_value(frontend, language):
    rng = random.Random(1)
    sparse = [int("1" + "".join(rng.choices("00012789", k=rng.randint(3, 11)))) for _ in range(300)]
    values = [*range(1, 1000), *sparse]
    spoken = frontend.normalize("\n\n".join(f"{value:,};" for value in values), language)
    assert [value_of(words) for words in spoken.split(";")[:-1]] == values


@pytest.mark.parametrize("tag", CONTROL_TAGS)
def test_tags_survive_and_their_neighbours_are_read(frontend, tag):
    assert frontend.normalize(f"We saw 3{tag}4 of them.") == f"We saw three{tag}four of them."
    assert frontend.normalize(f"一共3{tag}4个。") == f"一共三{tag}四个。"


@pytest.mark.parametrize(
    ("language", "spoken"),
    [(None, "twenty five"), ("en-GB", "twenty five"), ("zh_CN", "二十五"), ("JA", "二十五"), ("de", "25")],
)
def test_language_overrides_detection(frontend, language, spoken):
    assert frontend.normalize("25", language) == spoken


def test_a_sentence_without_words_takes_the_language_of_the_one_before(frontend):
    assert frontend.normalize("答案如下。\n\n42") == "答案如下。四十二"
    assert frontend.normalize("Das ist die Antwort.\n\n42") == "Das ist die Antwort. 42"


@pytest.mark.parametrize("language", ["", "English", "中文", "e", 3])
def test_what_is_no_language_code_is_refused_at_once(frontend, language):
    with pytest.raises(InputError, match="language must be a code"):
        check_language(language)
    with pytest.raises(InputError):
        frontend.segments("Hello.", language)


@pytest.mark.parametrize(
    "text", ["", " \r\n", "...", "？！。", "🎉", "\ufeff\u200b", "---\n```py\n```", "<strong></strong>", "%"]
)
def test_nothing_to_say(frontend, text):
    assert not is_speakable(text)
    assert not list(frontend.segments(text))
    assert not drain(frontend.sentence_stream(), text)
    assert not drain(frontend.word_stream(), text)


@pytest.mark.parametrize("text", ["a", "0", "好", "... ok", "[laughter]"])
def test_something_to_say(frontend, text):
    assert is_speakable(text)
    assert len(list(frontend.segments(text))) == 1


def test_pronunciations_match_whole_words_longest_first():
    entries = {"SQL": "sequel", "SQL Server": "the server", "C#": "see sharp", "重庆": "崇庆", "K8s": "cube 8"}
    frontend = TextFrontend(count_words, entries)
    assert frontend.normalize("SQL, SQL Server, MySQL, sql and C#") == "sequel, the server, MySQL, sql and see sharp"
    assert frontend.normalize("在重庆用SQL") == "在崇庆用sequel"
    assert list(frontend.segments("Use K8s.")) == [Segment("Use cube eight.", "Use K8s.")]


@pytest.mark.parametrize("entries", [{"": "x"}, {" ": "x"}, {"a": None}, {1: "one"}])
def test_bad_pronunciations_are_refused(entries):
    with pytest.raises(InputError, match="pronunciation"):
        TextFrontend(count_words, entries)


PHONES = (*CONTROL_TAGS, "<|endofsystem|>", "[HH]", "[AH0]", "[OW1]", "[a]", "[x]", "[h]", "[áng]", "[ǘ]")


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("Say [HH][AH0][OW1](twice) 2 times.", "Say [HH][AH0][OW1](twice) two times."),
        ("**银[h][a\u0301ng]**有2个，[ü\u0301]。", "银[h][áng]有两个，[ǘ]。"),
        ("- [x] papers[a]<|endofsystem|>3.", "[x] papers[a]<|endofsystem|>three."),
        ("[ǘ]", "[ǘ]."),
        ("去银行。", "去银[h][áng]。"),
    ],
)
def test_a_models_own_tags_go_through_whole(written, spoken):
    frontend = TextFrontend(count_bytes, {"银行": "银[h][a\u0301ng]"}, PHONES)
    assert [segment.text for segment in frontend.segments(written)] == [spoken]
    for stream in (frontend.sentence_stream(), frontend.word_stream()):
        assert "".join(segment.text for segment in drain(stream, written)) == spoken


def test_an_entry_that_looks_like_markup_is_still_replaced():
    frontend = TextFrontend(count_words, {"__init__": "dunder init"})
    assert "".join(part.text for part in drain(frontend.word_stream(), "Call __init__.")) == "Call dunder init."


@pytest.mark.parametrize("opening", ["<!--", "<style>", "<title>", "<!-- <!--"])
def test_markup_that_is_never_closed_loses_no_words(frontend, opening):
    text = f"Hello.\n{opening} " + "We have 2 more. [breath]" * 150
    assert frontend.normalize(text).count("We have two more.") == frontend.normalize(text).count("[breath]") == 150
    assert_cutting_changes_nothing(frontend, text, cut_up(text, random.Random(0)))


def test_a_long_comment_is_not_spoken(frontend):
    assert frontend.normalize("Hello.\n<!--" + "A note. " * 1000 + "--> Bye.") == "Hello. Bye."


def test_reasoning_that_is_never_closed_gives_a_warning(frontend):
    with pytest.warns(CosyVoiceWarning, match="</think>"):
        assert frontend.normalize("Hello.\n<think>Perhaps") == "Hello."


@pytest.mark.parametrize("picture", ["![a cat](data:image/png;base64,{})", '<img src="data:{}">a cat'])
def test_a_picture_held_in_the_text_is_not_spoken(frontend, picture):
    assert frontend.normalize(f"See {picture.format('iVBOR+/9' * 2000)} here.") == "See a cat here."


def test_long_markup_can_be_paced(frontend):
    seen = []
    frontend.normalize("<b></b>" * 3000, pace=lambda sentences: (seen.append(each) or each for each in sentences))
    assert len(seen) >= 10


def test_a_line_end_that_was_escaped_twice_is_a_space(frontend):
    assert frontend.normalize(r"要求：\n2个话题，即 \n。") == "要求：两个话题，即 \\n。"


def test_latex_signs_are_read_in_the_language_of_the_sentence(frontend):
    spoken = frontend.normalize(r"设$x \in A$，$y \notin B$，且$k \leqslant \frac12$，并且$a \not= b$。")
    assert spoken == "设x 属于 A, y 不属于 B，且k 小于等于二分之一，并且a 不等于 b。"


def test_ordinals(frontend):
    spoken = frontend.normalize("1st 2nd 3rd 5th 8th 9th 12th 20th 25th 112th 1000th")
    assert spoken == (
        "first second third fifth eighth ninth twelfth twentieth twenty fifth one hundred and twelfth one thousandth"
    )


def test_threads_share_a_frontend(frontend):
    written, spoken = zip(*READINGS, strict=True)
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(4) as pool:
        assert tuple(pool.map(frontend.normalize, written)) == spoken
