"""What is spoken and read, in a small and a large size. Nothing in the package was tuned to these."""

from dataclasses import dataclass
from random import Random

SIZES = ("small", "large")
RECORDING_SECONDS = {"small": 3, "large": 30}
SEED = 27


@dataclass(frozen=True)
class Texts:
    """Python and HTTP pack sentences into longer segments; the others go by sentence, for much the same audio."""

    speech: dict[str, list[str]]
    lines: dict[str, list[str]]  # of a book or a dub; all differ, since equal ones would share a take
    seconds_a_letter: float

    def plain(self, size: str) -> str:
        return "\n\n".join(self.speech[size])

    def book(self, size: str) -> str:
        """Markdown, in which every fourth line is a chapter's heading."""
        return "\n\n".join("# " * (index % 4 == 0) + line for index, line in enumerate(self.lines[size]))

    def subtitles(self, size: str) -> str:
        """SRT, in which every fourth cue has too little room, and must be sped up."""
        cues, start = [], 0.0
        for number, line in enumerate(self.lines[size], 1):
            end = start + len(line) * self.seconds_a_letter * (1.5 if number % 4 else 0.75)
            cues.append(f"{number}\n{_clock(start)} --> {_clock(end)}\n{line}\n")
            start = end
        return "\n".join(cues)


def _clock(seconds: float) -> str:
    return f"00:{seconds // 60:02.0f}:{seconds % 60:06.3f}".replace(".", ",")


# In the demo's words.
_SENTENCES = [
    "The last bus leaves from gate twelve at half past ten tomorrow.",
    "Your new ticket costs forty dollars and comes with a room for two.",
    "We are sorry that the morning flight was delayed by eighteen minutes.",
    "Please enter your account number and wait for the next message.",
    "On Thursday the temperature will be about sixty degrees at noon.",
    "There is a table by the door and it will be ready for you in five minutes.",
]
_LINES = [
    "The night train.",
    "It arrives late on Sunday.",
    "My phone is not here.",
    "We have one hour left.",
    "A great day.",
    "Is the door open now?",
    "You can try again on Monday.",
    "Thanks for all the nice days.",
]
PROSE = Texts(
    {"small": ["Your bus will be here in nine minutes."], "large": _SENTENCES},
    {"small": _LINES[:2], "large": _LINES},
    0.07,
)
# A seeded, endless model makes 0.8 s of audio from each byte: these give 3 s and 30 s.
TERSE = Texts(
    {"small": ["Run."], "large": ["Row the old boat out to the far reef."]},
    {"small": ["Up.", "Ah."], "large": ["Up.", "Ah.", "Why?", "Sit.", "Oh.", "Who?", "Eat.", "Bye."]},
    0.8,
)
RECORDED = "\n\n".join(_SENTENCES + _LINES)  # the demo says this, for the recordings

_SECTIONS = {
    "English": (
        "## Depot {0}\n\nOn March {1}, 20{2} the **north yard** sent {3},{4} crates for ${0}.{2} each, up {1}.5% on "
        "[last year](https://example.org/r/{4}). Dr. Okafor's van left at {5}:{2} p.m. and drove {4} km.\n\n"
        "- Call 555-0{4} before the {1}th.\n- Keep `bay_{0}` at -{5}°C, and *never* over {3}/8 full.\n\n"
    ),
    "Chinese": (
        "## 第{0}号仓库\n\n20{2}年3月{1}日，**北区**发出{3}{4}箱货物，每箱{0}.{2}元，比[去年](https://example.org/r/{4})"
        "增长{1}.5%。王师傅下午{5}:{2}出发，行驶了{4}km。\n\n"
        "- 请在{1}号前拨打010-5550{4}。\n- 冷库保持在-{5}℃，存货*不得*超过{3}/8。\n\n"
    ),
}
LANGUAGES = tuple(_SECTIONS)


def document(language: str, size: str) -> str:
    """For the text frontend: Markdown that is full of numbers, in one section or a hundred."""
    chance, ranges = Random(SEED), [(2, 99), (4, 20), (10, 59), (1, 7), (100, 999), (1, 11)]
    sections = range(1 if size == "small" else 100)
    return "".join(_SECTIONS[language].format(*(chance.randint(*one) for one in ranges)) for _ in sections)
