"""What must hold of any text, with no expected reading to compare with."""

import itertools
import random
import re
import string
import time

import pytest

from cosyvoice.text import TextFrontend
from cosyvoice.text.rules import Numerals
from tests.text.readings import CHINESE, ENGLISH, UNCHANGED
from tests.text.support import assert_cutting_changes_nothing, count_words, cut_up, spoken_words

FRAMES = {"en": "We have {} now.", "zh": "我们看到{}了。", "ja": "これは{}です。"}
SEPARATORS = [
    *" \n\t|_~#*&@\\^`-–—/;()[]{}<>=+x×→•🎉",
    *("**", "****", "~~", "__", "[3]", "[3][7]", ".[8]", "[^a]", "<b>", "</i>", "<br>", "<!-- -->", "&nbsp;", " - "),
    *("<|im_end|>", "[](a.png)", "</td><td>", "<span></span>", "$$", "\\(", "【2】", "①", "--", "..", " / ", ", "),
]


@pytest.mark.parametrize("language", FRAMES)
def test_separate_numbers_are_never_joined(frontend, language):
    say, rng = Numerals(language), random.Random(0)
    for separator in SEPARATORS * 3:
        left, right = rng.randrange(40, 100, 10), rng.randint(4, 9)
        spoken = frontend.normalize(FRAMES[language].format(f"{left}{separator}{right}"), language)
        assert say.cardinal(left) in spoken and say.cardinal(right) in spoken, (separator, spoken)
        assert say.cardinal(left + right) not in spoken, (separator, spoken)
        assert not re.search(f"{say.cardinal(left)}(?: point|点)", spoken), (separator, spoken)


@pytest.mark.parametrize("language", FRAMES)
def test_every_number_and_operator_of_a_sum_leaves_a_trace(frontend, language):
    """Changing any one of them changes the words, and so does leaving an operator out."""
    rng = random.Random(1)
    operators = ["+", "-", "*", "/", "×", "÷", "^", "<", ">", "−", "≥"]
    for _ in range(120):
        gap = rng.choice(["", " "])
        numbers = [str(rng.randint(11, 10 ** rng.randint(2, 4))) for _ in range(3)]
        parts = [
            numbers[0],
            rng.choice(operators),
            numbers[1],
            rng.choice(operators),
            rng.choice("ny"),
            "=",
            numbers[2],
        ]

        def words(parts, gap=gap):
            return spoken_words(frontend.normalize(FRAMES[language].format(gap.join(parts)), language))

        spoken = words(parts)
        for place in (0, 2, 6):
            assert words([*parts[:place], str(int(parts[place]) + 1), *parts[place + 1 :]]) != spoken, parts
        for place in (1, 3, 5):
            for other in (" ", "-" if parts[place] == "+" else "+"):
                assert words([*parts[:place], other, *parts[place + 1 :]]) != spoken, (gap.join(parts), other)


# Texts that hold no markup of their own.
PROSE = [text for text in [*dict(ENGLISH + CHINESE), *UNCHANGED] if not re.search(r"[*<]|\$[a-z]", text)]
WRAPPINGS = [
    *("**{}**", "*{}*", "_{}_", "***{}***", "~~{}~~", "# {}", "> {}", "- {}", "> 　- **{}**", "| {} |\n|---|"),
    *("[{}](https://example.com/a?b=1)", "<p>{}</p>", '<div class="a. b"><i>{}</i></div>', "<speak>{}</speak>"),
    *("```\n{}\n```", "<think>2 + 2</think>{}", "---\ntitle: 7\n---\n{}", "1\n00:00:01,000 --> 00:00:02,000\n{}\n"),
    *("{}[12]", "{} [3][4]", "{}[^note]", "{}<sup>[5]</sup>", "{}<!-- 9 -->"),
]


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_markup_around_a_text_does_not_change_its_words(frontend, wrapping):
    for text in PROSE:
        assert spoken_words(frontend.normalize(wrapping.format(text))) == spoken_words(frontend.normalize(text)), text


@pytest.mark.parametrize("wrapping", ["**{}**", "*{}*", "`{}`", "[{}](a.html)", "<b>{}</b>", "{}[7]", "{}[2][31]"])
def test_markup_around_a_word_does_not_change_the_words(frontend, wrapping):
    rng = random.Random(2)
    for text in filter(str.isascii, PROSE):
        words = text.split(" ")
        place = rng.choice([i for i, word in enumerate(words) if len(word) > 1])
        marked = " ".join([*words[:place], wrapping.format(words[place]), *words[place + 1 :]])
        assert spoken_words(frontend.normalize(marked)) == spoken_words(frontend.normalize(text)), marked


FRAGMENTS = [
    *SEPARATORS,
    *"❌π√！或",
    *(" or ", "a-z", ".wav", "<title>"),
    *"0125.,:!?\"'$%。，“”年的",
    *(
        " ",
        " ",
        "\n",
        "\n\n",
        "\r\n",
        "the ",
        "and ",
        "a ",
        "She ",
        "said",
        "10",
        "2024",
        "3/4",
        "km",
        "m",
        "s",
        "n",
        "等于",
    ),
    *(
        "](",
        "![",
        "```",
        "---",
        "# ",
        "1. ",
        "> ",
        "<p>",
        "<think>",
        "</think>",
        "<|zh|>",
        "[breath]",
        "<strong>",
        "&amp;",
    ),
    *(
        "\\frac{",
        "\\[",
        "\\]",
        "\\)",
        "title: ",
        "00:01.0 --> 00:02.0",
        "WEBVTT",
        "<a b=",
        "<!--",
        "-->",
        "]: /",
        "他说",
    ),
]


@pytest.mark.filterwarnings("ignore:The text's end is not spoken")
def test_any_mixture_of_marks_streams_exactly(frontend):
    rng = random.Random(3)
    for _ in range(400):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randint(2, 14)))
        assert_cutting_changes_nothing(frontend, text, cut_up(text, rng, longest=rng.choice([1, 4])))


MARKS = [*string.punctuation, *" \n1aA。，—…“【好★²\u0301"]
PAIRS = ["".join(pair) for pair in itertools.combinations(MARKS, 2)]


def cost(frontend, text):
    started = time.thread_time()
    frontend.normalize(text + " Original message. Hello.")
    return time.thread_time() - started


def assert_linear(units, length, opening=""):
    """Four times the text may cost eight times as much; a square law would cost sixteen."""
    frontend = TextFrontend(count_words)
    for unit in units:
        short, long = (opening + unit * (size // len(unit)) for size in (length, 4 * length))
        assert any(cost(frontend, long) < 8 * cost(frontend, short) + 0.02 for _ in range(3)), repr(unit)


@pytest.mark.filterwarnings("ignore:The text's end is not spoken")
@pytest.mark.timeout(300)
class TestCostIsLinear:
    def test_on_short_runs_of_every_mark_and_pair(self):
        assert_linear(MARKS + PAIRS, 40)

    @pytest.mark.parametrize("opening", ["It is 5 ", "2^(", "y = ", "<a b=", "[a](", "$"])
    def test_on_runs_within_something_unfinished(self, opening):
        assert_linear([*MARKS, "a-", "a - ", "1-", "1 * ", "好-"], 40, opening)

    def test_on_runs_longer_than_anything_is_held(self):
        assert_linear(MARKS + random.Random(4).sample(PAIRS, 10), 2500)

    def test_on_markup_that_is_never_closed(self):
        assert_linear(["\n<!--", "\n<style>a", "<sub alias=a>"], 2500)

    @pytest.mark.exhaustive
    @pytest.mark.timeout(900)
    def test_on_long_runs_of_every_pair(self):
        # A line's first 2,000 characters of list marks cost nothing, so a run of those must be well past that.
        assert_linear([pair for pair in PAIRS if " " in pair], 10_000)
        assert_linear([pair for pair in PAIRS if " " not in pair], 2500)
