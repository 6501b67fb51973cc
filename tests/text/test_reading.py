import random
import re
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from cosyvoice.errors import CosyVoiceWarning, InputError
from cosyvoice.text import CONTROL_TAGS, Segment, TextFrontend, check_language, is_speakable
from tests.text.readings import READINGS, UNCHANGED
from tests.text.support import CASES, count_bytes, count_words, drain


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


def test_a_sentence_that_wetext_fails_on_is_still_spoken(frontend, monkeypatch):
    import wetext

    normalize = wetext.Normalizer.normalize

    def fail_on_42(self, text):
        assert text != "42"
        return normalize(self, text)

    monkeypatch.setattr(wetext.Normalizer, "normalize", fail_on_42)
    with pytest.warns(CosyVoiceWarning, match="We have 42 left") as caught:
        assert frontend.normalize("We have 42 left. We had 50.") == "We have four two left. We had fifty."
    assert len(caught) == 1


def test_wetext_is_loaded_only_for_a_number():
    script = """
import sys
from cosyvoice.text import TextFrontend
frontend = TextFrontend(len)
frontend.normalize("No numbers here.")
assert "wetext" not in sys.modules
frontend.warm_up()
assert "wetext" in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_threads_share_a_frontend(frontend):
    written, spoken = zip(*READINGS, strict=True)
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(4) as pool:
        assert tuple(pool.map(frontend.normalize, written)) == spoken
