"""Unlimited training sequences for the LM: random texts in every layout, with the speech tokens that say them."""

from dataclasses import dataclass
from pathlib import Path
from random import Random

from cosyvoice.models.base import LmPrompt
from cosyvoice.text.markup import CONTROL_TAGS
from tools.demo.blueprint import read_blueprint, read_tokenizer, spellings
from tools.demo.held_out import is_held_out
from tools.demo.speech_tokens import REST, SpeechTokens
from tools.demo.vocabulary import COMMA, DIGITS, NUMBERS, PROMPT_TEXT, STOP, WORDS, random_sentence

IGNORED = -1
_LETTERS = "eeeeetttaaaooiinnsshhrrdlcumwfgypbvk"


@dataclass(frozen=True)
class Example:
    """All lists run along the sequence."""

    ids: list[int]
    targets: list[int]
    places: list[int]  # of a text token that is to be spoken: how many such come before it
    progress: list[int]  # where the next unit is chosen: how many have been said
    pointers: list[int]  # there too: the position of that unit's text token, of TASK at the end, or 0 to wait


@dataclass(frozen=True)
class _Step:
    token: int
    said: int = IGNORED  # for a choice, how many units came before it
    reads: int | None = None  # the index of the text token that it starts to say


class Examples:
    def __init__(self, work: Path) -> None:
        self.config, self.table, self._tokenizer = read_blueprint(work).lm, SpeechTokens(work), read_tokenizer(work)
        self.unit_of = {self._encode(piece)[0]: unit for piece, unit in spellings().items()}

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids

    def draw(self, random: Random, most_words: int) -> Example:
        """The LM learns to start at the text's first word, which shows by having no space before it."""
        interleaved = random.random() < 0.3
        text = self._text(random, most_words, in_pieces=interleaved and random.random() < 0.3)
        lead, prompt = [], []
        if (mode := random.random()) < 0.65:
            lead, prompt = self._prompt(random, most_words)
        elif mode < 0.7 and not interleaved:
            lead = self._encode(_foreign(random, random.randint(1, 8)) + CONTROL_TAGS[0])
        steps = self._speak(random, lead + text, len(lead), len(prompt), interleaved)
        speech = prompt + [step.token for step in steps[:-1]]
        if interleaved:
            ids, _ = self.config.interleaved_layout(LmPrompt(), lead + text, speech)
        else:
            ids = self.config.whole_layout(LmPrompt(transcript=lead, speech=speech), text)
        return self._label(ids, steps, len(lead), len(prompt))

    def _text(self, random: Random, most_words: int, in_pieces: bool) -> list[int]:
        count = random.randint(1, min(most_words, random.choice([6, 14, 14, 14, 30, most_words])))
        while is_held_out(text := _write(random, _units(random, count))):
            pass
        if random.random() < 0.04:
            words = text.split(" ")
            stranger = random.choice(
                [_foreign(random, 1), _foreign(random, 1), "-", *random.sample(CONTROL_TAGS[1:], 1)]
            )
            words.insert(random.randint(1, len(words)), stranger)
            text = " ".join(words)
        if not in_pieces:
            return self._encode(text)
        share = random.choice([0.3, 1])  # of the spaces that end a piece
        marked = "".join(" |" if char == " " and random.random() < share else char for char in text)
        return [token for piece in marked.split("|") for token in self._encode(piece)]

    def _prompt(self, random: Random, most_words: int) -> tuple[list[int], list[int]]:
        """A transcript, and speech tokens as the speech tokenizer might hear them."""
        count = random.randint(1, min(most_words, random.choice([8, 16, 16, 16, most_words])))
        kind = random.random()
        if kind < 0.25:
            transcript = _foreign(random, count).capitalize() + random.choice([".", ".", "?", ""])
        else:
            transcript = PROMPT_TEXT if kind < 0.35 and most_words > 12 else _write(random, _units(random, count))
        lead = self._encode(transcript)
        units = [self.unit_of[token] for token in lead if token in self.unit_of]
        if kind < 0.25:
            units = random.choices([*WORDS, REST], k=count + 1)
        heard = self.table.saying([REST, *units, *[REST] * random.choice([0, 1, 1, 3])])
        slips = random.choice([0, 0.1, 0.2, 0.6])
        tokens = []
        for token in heard:
            if random.random() > slips:
                tokens.append(token)
            else:
                tokens += random.choice([[], [token, token], [random.randrange(self.table.size - 1)]])
        return lead, tokens + self.table.closing

    def _speak(self, random: Random, text: list[int], lead: int, prompt: int, interleaved: bool) -> list[_Step]:
        """Each generated token, END last. Interleaved speech rests while its next word has not arrived."""
        config, rest = self.config, self.table.rest
        spoken = [index for index in range(lead, len(text)) if text[index] in self.unit_of]
        groups = len(text) // config.text_group if interleaved else 0
        steps, said = [_Step(token) for token in rest[random.randint(0, 1) :]], 0
        while True:
            group = (prompt + len(steps)) // config.speech_group
            complete = group >= groups
            visible = len(text) if complete else (group + 1) * config.text_group
            if said < len(spoken) and spoken[said] < visible:
                unit = self.unit_of[text[spoken[said]]]
                first, *others = self.table.of[unit]
                pause = rest[random.randint(0, 1) :] if unit == STOP else []
                steps += [_Step(first, said, spoken[said]), *map(_Step, others + pause)]
                said += 1
            elif complete and steps[-1].token == rest[-1]:
                return [*steps, _Step(config.speech_vocab, said)]
            else:
                steps += [_Step(rest[0], said), *map(_Step, rest[1:])]

    def _label(self, ids: list[int], steps: list[_Step], lead: int, prompt: int) -> Example:
        space = self.config
        targets, places, progress, pointers = ([IGNORED] * len(ids) for _ in range(4))
        text = [position for position, token in enumerate(ids) if space.outputs <= token < space.start]
        speech = [position for position, token in enumerate(ids) if token < space.outputs][prompt:]
        task = ids.index(space.task)
        for place, position in enumerate(p for p in text[lead:] if ids[p] - space.outputs in self.unit_of):
            places[position] = place
        for position in speech:
            if position < task and ids[position + 1] >= space.outputs:
                targets[position] = self.config.outputs - 1  # FILL
        for position, step in zip([*speech, len(ids)], steps, strict=True):
            targets[position - 1], progress[position - 1] = step.token, step.said
            if step.said != IGNORED:
                pointers[position - 1] = (task if position > task else 0) if step.reads is None else text[step.reads]
        return Example(ids, targets, places, progress, pointers)


def _units(random: Random, count: int) -> list[str]:
    """Sentences of `count` words in all. Many are digits with runs and repeats, the hardest to keep one's place in."""
    units: list[str] = []
    while count:
        length = count if random.random() < 0.5 else random.randint(1, count)
        count -= length
        if random.random() < 0.55:
            units += random_sentence(random, length)
            continue
        carrier = random_sentence(random, random.randint(0, min(3, length - 1)))[:-1]
        pool, stickiness = random.sample(DIGITS, random.choice([3, 11, 11])), random.choice([0, 0.2, 0.4])
        group, digit = random.choice([1, 3, 4, 99, 99, 99]), random.choice(pool)
        units += carrier
        for index in range(length - len(carrier)):
            digit = digit if random.random() < stickiness else random.choice(pool)
            units += [COMMA, digit] if index and index % group == 0 else [digit]
        units.append(STOP)
    return units if random.random() < 0.9 else units[:-1]


def _write(random: Random, units: list[str]) -> str:
    capitals, text, previous = random.choice([0, 0, 0, 0.15, 0.5]), "", STOP
    for unit in units:
        if unit in (STOP, COMMA):
            text += random.choice(".....?!" if unit == STOP else ",,,,,,;:")
        elif unit == "'clock":
            text += unit
        elif unit in NUMBERS and previous in NUMBERS and random.random() < 0.08:
            text += f"-{unit}"
        elif unit in ("am", "pm") and random.random() < 0.6:
            text += f" {unit.upper()}"
        else:
            text += f" {unit.capitalize() if random.random() < (0.7 if previous == STOP else capitals) else unit}"
        previous = unit
    return text.strip()


def _foreign(random: Random, count: int) -> str:
    """Words from outside the vocabulary, among some from inside it."""
    words = [
        random.choice(WORDS) if random.random() < 0.35 else "".join(random.choices(_LETTERS, k=random.randint(2, 7)))
        for _ in range(count)
    ]
    return " ".join(word + random.choices(["", ",", "'s", "é"], [40, 3, 1, 1])[0] for word in words)
