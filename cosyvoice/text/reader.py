"""From a written sentence to spoken words."""

import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cosyvoice.errors import CosyVoiceWarning
from cosyvoice.text import chinese, english, japanese, lexicon
from cosyvoice.text.characters import CJK, CLOSERS, LATIN, PAUSES, STOPS, fold_width, is_unspaced
from cosyvoice.text.language import OTHER, detect, language_at, rules_for
from cosyvoice.text.markup import Traced, has_speech, respell, strip_markup
from cosyvoice.text.numerals import Numerals, WetextError
from cosyvoice.text.pronunciations import Pronunciations
from cosyvoice.text.rule import any_of
from cosyvoice.text.sentences import Sentence
from cosyvoice.text.tags import ANY_STAND_IN, STAND_INS, restore_tags
from cosyvoice.text.units import CURRENCY, UNIT

_RULES = {"en": english.RULES, "zh": chinese.RULES, "ja": japanese.RULES}
_LOOKAHEAD_WORDS = 3

_TOKEN = re.compile(rf"[^\W\d_{CJK}²³]+(?:['’][{LATIN}]+)*|\d+|.")
# Where a rule may apply. Everything else is a plain word: it is the same in any language and any context.
_NOT_PLAIN = re.compile(
    rf"(?!(?<=[A-Za-z])-[A-Za-z])[^\w\s{PAUSES}{STOPS}{CLOSERS}“‘（「『《【{ANY_STAND_IN}]|[\d_²³]"
    r"|[:.'’—（][\d/]|(?<=\d ):|(?<=\d)[A-Za-z]|[A-Za-z][A-Za-z_+-]*(?:[.@$\d]|:[/\w])"
    rf"|(?:{CURRENCY}|{UNIT}|{any_of(lexicon.SHORT_MONTHS)}|vs|x|[IVX]{{2,}})(?![A-Za-z])"
)
_OPENERS = "“‘（(「『《【" + STAND_INS["<strong>"] + STAND_INS["<laughter>"]
# The end of a text that more characters could turn into something else: a word, a link or an HTML tag.
_UNFINISHED = re.compile(rf"(?:\]\([^)]*|</?[a-z][^<>]*|[^\s{CJK}，、；])*+\Z")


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


class Reader:
    """Reads the sentences of one text, in order: one with no language of its own takes that of the one before."""

    def __init__(self, language: str | None, pronunciations: Pronunciations) -> None:
        self._language = rules_for(language)
        self._previous: str | None = None
        self._pronunciations = pronunciations
        self._numerals = {language: Numerals(language) for language in _RULES}
        self._failure: WetextError | None = None

    def read(self, sentence: Sentence) -> list[Word]:
        clean = self._clean(respell(sentence.source), sentence)
        if not clean.has_speech():
            return []
        self._previous = self._language or detect(clean.text, self._previous)[0]
        self._failure = None
        groups = list(_group(self._tokens(clean, self._previous)))
        if self._failure:
            message = f"wetext failed ({self._failure}), so numbers are read digit by digit in {sentence.source!r}."
            warnings.warn(message, CosyVoiceWarning, stacklevel=2)
        return _words(groups, sentence.source, len(sentence.source))

    def read_beginning(self, sentence: Sentence) -> list[Word]:
        """Those words of an unfinished sentence that `read` will return however it goes on."""
        unfinished = _UNFINISHED.search(fold_width(sentence.source))
        assert unfinished
        source = sentence.source[: unfinished.start()]
        respelled = respell(source)
        undecided = self._pronunciations.undecided_from(respelled)
        clean = self._clean(respelled, sentence)
        if undecided is not None:
            kept = sum(end <= undecided for end in clean.ends)
            clean = Traced(clean.text[:kept], clean.ends[:kept])
        language, is_settled = (self._language, True) if self._language else detect(clean.text, self._previous)
        tokens = _settled(list(self._tokens(clean, language)), is_settled)
        groups = list(_group(tokens))
        # Punctuation may yet join the last word, unless a space has closed it.
        if groups and (tokens[-1].text != " " or not tokens[-1].is_plain or is_unspaced(groups[-1][-1].text[-1])):
            groups.pop()
        if not any(has_speech(token.text) for group in groups for token in group):
            return []
        return _words(groups, source, groups[-1][-1].end)

    def _clean(self, respelled: Traced, sentence: Sentence) -> Traced:
        return strip_markup(self._pronunciations.apply(respelled), sentence.starts_line)

    def _tokens(self, clean: Traced, language: str) -> Iterator[_Token]:
        text, position = clean.text, 0
        while token := _TOKEN.match(text, position):
            is_plain = not _NOT_PLAIN.match(text, position)
            reading = None if is_plain else self._apply_rules(token, language)
            words, position = reading or (token[0], token.end())
            yield _Token(words, clean.ends[position - 1], is_plain, reading is not None)

    def _apply_rules(self, token: re.Match[str], language: str) -> tuple[str, int] | None:
        if not self._language:
            language = language_at(token.string, token.start(), language)
        if language == OTHER:
            return None
        say = self._numerals[language]
        try:
            return _RULES[language].read(token.string, token.start(), say)
        except WetextError as error:
            self._failure = error
            return (say.digits(token[0]), token.end()) if token[0].isdecimal() else None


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
            starts_cjk_word = (is_cjk or left in ANY_STAND_IN) and left not in _OPENERS and not in_expression
            if spaced or (starts_cjk_word and (right.isalnum() or right in _OPENERS)):
                yield group
                group = []
            text = " " + text if spaced and text not in (",", ".") else text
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
        elif token.text[0].isalpha():
            plain_words_after += 0.5 if is_unspaced(token.text[0]) else 1
    return tokens[:count]


def _words(groups: list[list[_Token]], source: str, source_end: int) -> list[Word]:
    words, start, binds_next = [], 0, False
    for group in groups:
        end = source_end if group is groups[-1] else group[-1].end
        text = "".join(token.text for token in group)
        is_title = group[0].is_rewritten and text.lstrip()[0].isupper()  # it goes with what follows instead
        is_bound = (binds_next and not is_title) or not has_speech(text)
        words.append(Word(restore_tags(text), source[start:end], is_bound))
        start, binds_next = end, text[-1] == "." or (not group[-1].is_plain and text[-1] not in PAUSES)
    return words
