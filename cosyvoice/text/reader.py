"""From a written sentence to spoken words, by the user's pronunciations and then the language's rules."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cosyvoice.errors import InputError
from cosyvoice.text import characters, chinese, english, japanese
from cosyvoice.text.characters import CJK, CLOSERS, LATIN, OPENING, PAUSES, STAND_IN, STOPS, Traced, is_unspaced
from cosyvoice.text.language import OTHER, SHORT_MONTHS, UNSURE, detect, language_at, rules_for
from cosyvoice.text.markup import Tags
from cosyvoice.text.rules import CURRENCY, OPERATORS, UNIT, Numerals, any_of
from cosyvoice.text.sentences import Sentence

# A letter or digit of a script that is written with spaces: entries in those match whole words only.
_WORD_CHARACTER = rf"[^\W_{CJK}\uac00-\ud7a3]"


class Pronunciations:
    def __init__(self, entries: Mapping[str, str], tags: Tags) -> None:
        self._spoken: dict[str, str] = {}
        for written, spoken in entries.items():
            if not (isinstance(written, str) and isinstance(spoken, str) and _clean(written, tags)):
                raise InputError(f"A pronunciation maps some text to other text, but got {written!r}: {spoken!r}.")
            self._spoken[_clean(written, tags)] = _clean(spoken, tags)
        longest_first = sorted(self._spoken, key=len, reverse=True)
        self.literals = tuple(written for written in longest_first if not written[0].isalnum())  # never markup
        self._pattern = re.compile("|".join(map(_whole_word, longest_first)))
        self._longest = max(map(len, self._spoken), default=0)
        self._beginnings = {written[:end] for written in self._spoken for end in range(1, len(written) + 1)}

    def apply(self, traced: Traced) -> Traced:
        return traced.sub(self._pattern, lambda found: self._spoken[found[0]]) if self._spoken else traced

    def undecided_from(self, traced: Traced) -> int | None:
        """The place in the source where an entry may begin that more text could complete."""
        for start in range(max(len(traced.text) - self._longest, 0), len(traced.text)):
            if traced.text[start:] in self._beginnings:
                return traced.ends[start] - 1
        return None


def _clean(text: str, tags: Tags) -> str:
    return characters.respell(tags.hide(characters.Tidier().feed(text))).text.strip()


def _whole_word(written: str) -> str:
    left = f"(?<!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, written[0]) else ""
    right = f"(?!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, written[-1]) else ""
    return left + re.escape(written) + right


_RULES = {"en": english.RULES, "zh": chinese.RULES, "ja": japanese.RULES}
_LOOKAHEAD_WORDS = 3

_TOKEN = re.compile(rf"[^\W\d_{CJK}²³Ⅰ-Ⅻ]+(?:['’][{LATIN}]+)*|\d+|.")
# Where a rule may apply. Everything else is a plain word: it is the same in any language and any context.
_NOT_PLAIN = re.compile(
    rf"(?!(?<=[A-Za-z]{{2}})-[A-Za-z]|(?<=[A-Za-z])-[A-Za-z]{{2}})[^\w\s{PAUSES}{STOPS}{CLOSERS}“‘(（「『《【{STAND_IN}]"
    r"|[\d_²³]|!=|[:.'’—(（][\d/]|(?<=\d ):|(?<=\d)\.x|(?<=\d)[A-Za-z\x22]"
    r"|[A-Za-z][A-Za-z_+-]*(?:[.@$\d]|:[/\w])|[πⅠ-Ⅻ]|a-[fz]|A-[FZ]|(?<![A-Za-z\d.])\.[A-Za-z]"
    r"|(?:(?<=[\d)])|(?<=(?<![A-Za-z])[nkmr]))[!！]"
    rf"|(?:{CURRENCY}|{UNIT}|{any_of(SHORT_MONTHS)}|vs|x|[IVX]{{2,}})(?![A-Za-z])"
)
_NUMERAL = re.compile(r"[一二三四五六七八九]|(?<=\d\d)两|两[种个位者]")  # but 2两 is a weight
_OPENER = re.compile(f"[“‘（(「『《【{OPENING}]")
_STAND_IN = re.compile(f"[{STAND_IN}]")
# The last word of a text, which more characters could turn into something else.
_UNFINISHED = re.compile(rf"(?<![^\s{CJK}，、；])[^\s{CJK}，、；]*+\Z")


@dataclass(frozen=True)
class Word:
    """A word, a CJK character or a whole number, with the punctuation that touches it."""

    text: str  # with the space before it
    source: str
    is_bound: bool = False  # to the word before: a unit to its number, a name to its title


class _Token(NamedTuple):
    text: str
    end: int
    is_plain: bool
    is_rewritten: bool
    is_operator: bool = False


class Reader:
    """Reads the sentences of one text, in order: one with no language of its own takes that of the one before."""

    def __init__(self, language: str | None, pronunciations: Pronunciations) -> None:
        self._language = rules_for(language)
        self._previous: str | None = None
        self._pronunciations = pronunciations

    def read(self, sentence: Sentence) -> list[Word]:
        clean = self._clean(characters.respell(sentence.source), sentence)
        if not characters.has_speech(clean.text):
            return []
        if sentence.first_words:
            self._previous = detect(sentence.first_words, None)[0]
            self._previous = None if self._previous == OTHER else self._previous  # one word is too little to tell
        chosen = rules_for(sentence.language) or self._language
        language = chosen or detect(clean.text, self._previous, UNSURE if re.search(r"\d", clean.text) else "en")[0]
        self._previous = self._previous if language == UNSURE else language
        groups = list(_group(_tokens(clean, OTHER if language == UNSURE else language, bool(chosen))))
        return _words(groups, sentence.source, len(sentence.source))

    def read_beginning(self, sentence: Sentence) -> list[Word]:
        """Those words of an unfinished sentence that `read` will return however it goes on."""
        unfinished = _UNFINISHED.search(characters.fold_width(sentence.source))
        assert unfinished
        source = sentence.source[: unfinished.start()]
        respelled = characters.respell(source)
        undecided = self._pronunciations.undecided_from(respelled)
        clean = self._clean(respelled, sentence)
        if undecided is not None:
            kept = sum(end <= undecided for end in clean.ends)
            clean = Traced(clean.text[:kept], clean.ends[:kept])
        chosen = rules_for(sentence.language) or self._language
        language, is_settled = (chosen, True) if chosen else detect(clean.text, self._previous)
        tokens = _settled(list(_tokens(clean, language, bool(chosen))), is_settled)
        groups = list(_group(tokens))
        # Punctuation may yet join the last word, unless a space has closed it.
        if groups and (tokens[-1].text != " " or not tokens[-1].is_plain or is_unspaced(groups[-1][-1].text[-1])):
            groups.pop()
        if not any(characters.has_speech(token.text) for group in groups for token in group):
            return []
        return _words(groups, source, groups[-1][-1].end)

    def _clean(self, respelled: Traced, sentence: Sentence) -> Traced:
        return characters.simplify_symbols(self._pronunciations.apply(respelled), sentence.starts_line)


def _tokens(clean: Traced, sentence_language: str, is_chosen: bool) -> Iterator[_Token]:
    text, position, last_number = clean.text, 0, ""
    while token := _TOKEN.match(text, position):
        start, reading = position, None
        if not (is_plain := not _NOT_PLAIN.match(text, start)):
            language = sentence_language if is_chosen else language_at(text, start, sentence_language)
            reading = None if language == OTHER else _RULES[language].read(text, start, Numerals(language))
        words, position = reading or (token[0], token.end())
        number = re.match(r"(?:\*{3}[* ]*)?(\d+)", text[start:position]) if reading else None
        # "20 5" is not 25, nor is 280一晚 281.
        runs_on = last_number[-1:].isdigit() and _NUMERAL.match(text, start) and not reading
        if runs_on or (number and last_number and (language != "en" or len(last_number + number[1]) > 2)):
            yield _Token(", " if language == "en" else "、", clean.ends[start - 1], False, True)
        if words.strip():
            last_number = text[start:position] if reading and re.search(r"\d%?$", text[start:position]) else ""
        is_operator = any(character in OPERATORS for character in text[start:position]) and not is_plain
        yield _Token(words, clean.ends[position - 1], is_plain, reading is not None, is_operator)


def _group(tokens: Iterable[_Token]) -> Iterator[list[_Token]]:
    """Gather tokens into words. A word that follows a space has that space at the start of its first token."""
    group: list[_Token] = []
    spaced = False
    for token in tokens:
        spaced = spaced or token.text.startswith(" ")
        text = token.text.strip()
        if not text:
            continue
        if group:
            last = group[-1]
            left, right = last.text[-1], text[0]
            is_cjk = is_unspaced(left) or is_unspaced(right)
            if is_cjk:
                spaced = spaced and not (is_unspaced(left) and (is_unspaced(right) or not left.isalpha()))
            elif token.is_rewritten or last.is_rewritten:
                spaced = spaced or (left.isalnum() and right.isalnum())
            in_expression = not (last.is_plain or token.is_plain or spaced)
            starts_cjk_word = (is_cjk or _STAND_IN.match(left)) and not _OPENER.match(left) and not in_expression
            if spaced or (starts_cjk_word and (right.isalnum() or _OPENER.match(right))):
                yield group
                group = []
            text = " " + text if spaced and text not in (",", ".", "、", "，") else text
        group.append(token._replace(text=text))
        spaced = token.text.endswith(" ")
    if group:
        yield group


def _settled(tokens: list[_Token], language_is_settled: bool) -> list[_Token]:
    """The tokens before the first whose reading could still change."""
    count, plain_words_after = len(tokens), 0.0
    for index, token in reversed(list(enumerate(tokens))):
        if not token.is_plain:
            if plain_words_after < _LOOKAHEAD_WORDS or not language_is_settled:
                count = index
            if token.is_operator and plain_words_after < _LOOKAHEAD_WORDS:
                plain_words_after = 0  # a sum is read as a whole
        elif token.text[0].isalpha():
            plain_words_after += 0.5 if is_unspaced(token.text[0]) else 1
    return tokens[:count]


def _words(groups: list[list[_Token]], source: str, source_end: int) -> list[Word]:
    words, start, binds_next = [], 0, False
    for group in groups:
        end = source_end if group is groups[-1] else group[-1].end
        text = "".join(token.text for token in group)
        is_title = group[0].is_rewritten and text.lstrip()[0].isupper()  # it goes with what follows instead
        is_bound = (binds_next and not is_title) or not characters.has_speech(text)
        words.append(Word(text, source[start:end], is_bound))
        start, binds_next = end, text[-1] == "." or (not group[-1].is_plain and text[-1] not in PAUSES)
    return words
