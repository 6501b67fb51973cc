"""How right the listener is on the demo, whose speech tokens stand for its words and so tell the truth.

    python -m tools.listener_check words  [--whisper ID] [--limit N]    # word starts, at three speeds
    python -m tools.listener_check verify [--whisper ID] [--limit N]    # faults that are planted in the LM's output

The two voices take turns on the evaluation's sentences.
"""

import argparse
import re
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import cycle
from random import Random
from typing import Any
from unittest import mock

import numpy as np

from cosyvoice import Audio, CosyVoice2, CosyVoiceWarning
from cosyvoice._assets import DEFAULT_WHISPER
from cosyvoice.listener.scoring import bundled_sentences
from cosyvoice.llm.generation import SpeechTokens

TOKEN_SECONDS = 0.04
SPEEDS = (1.0, 0.7, 1.5)
FAULTS = ("a dropped word", "a repeat", "an early end", "the prompt's words")
Tokens = list[int]


@contextmanager
def lm_output(change_first: Callable[[Tokens], Tokens] = list) -> Iterator[list[Tokens]]:
    """The tokens of each try, for `speak`."""
    finish, seen = SpeechTokens.finish, list[Tokens]()

    def record(output: SpeechTokens, reason: Any) -> None:
        output.tokens = output.tokens if seen else change_first(output.tokens)
        seen.append(output.tokens)
        finish(output, reason)

    with mock.patch.object(SpeechTokens, "finish", record):
        yield seen


@cache
def first_token(tts: CosyVoice2, word: str) -> int:
    """An utterance ends in the last of three tokens of rest, and starts with some of them."""
    with lm_output() as seen:
        tts.speak(f"{word}.", seed=0, text_frontend=False)
    return next(token for token in seen[0] if not seen[0][-1] - 2 <= token <= seen[0][-1])


def spoken_words(tts: CosyVoice2, text: str) -> list[str]:
    return re.findall(r"(?<![\w'])[a-z]+", tts.frontend.text_normalize(text, split=False).lower())


def word_starts(tokens: Tokens, firsts: Sequence[int]) -> list[int]:
    starts = [-1]
    for token in firsts:
        starts.append(tokens.index(token, starts[-1] + 1))
    return starts[1:]


def start_errors(tts: CosyVoice2, text: str, voice: str, **options: Any) -> list[float]:
    """In seconds, for each spoken word. The text is written out first, so that each of those is timed."""
    text = " ".join(tts.frontend.text_normalize(text))
    firsts = [first_token(tts, word) for word in spoken_words(tts, text)]
    with lm_output() as seen:
        audio = tts.speak(text, voice, timestamps=True, text_frontend=False, **options)
    truth = np.array(word_starts(seen[0], firsts)) * TOKEN_SECONDS / options.get("speed", 1)
    return [word.start - start for word, start in zip(audio.words, truth, strict=True)]


def _plant(fault: str, firsts: list[int], prompt: Sequence[int], random: Random, tokens: Tokens) -> Tokens:
    starts = word_starts(tokens, firsts)
    starts.append(next(i for i in range(starts[-1] + 1, len(tokens)) if tokens[i] != tokens[i - 1] + 1))
    word = random.randrange(fault == "an early end", len(firsts))
    start, end = starts[word : word + 2]
    return {
        "a dropped word": tokens[:start] + tokens[end:],
        "a repeat": tokens[:end] + tokens[start:],
        "an early end": tokens[:start] + tokens[starts[-1] :],
        "the prompt's words": [*prompt[-random.randint(18, 40) : -2], *tokens],
    }[fault]


def with_fault(tts: CosyVoice2, text: str, voice: str, fault: str, seed: int) -> Audio:
    firsts = [first_token(tts, word) for word in spoken_words(tts, text)]
    with lm_output(partial(_plant, fault, firsts, tts.voices.get(voice)._prompt.tokens, Random(seed))):
        return tts.speak(text, voice, seed=seed, verify=True)


def report_words(tts: CosyVoice2, jobs: list[tuple[int, str, str]]) -> None:
    for speed in SPEEDS:
        before = tts.status().busy_seconds["listener"]
        errors = np.concatenate([start_errors(tts, text, voice, seed=seed, speed=speed) for seed, text, voice in jobs])
        median, p95, most = 1000 * np.percentile(np.abs(errors), [50, 95, 100])
        seconds = (tts.status().busy_seconds["listener"] - before) / len(jobs)
        print(f"speed {speed}, {len(errors)} words: median {median:.0f} ms, p95 {p95:.0f}, most {most:.0f};", end=" ")
        print(f"{seconds:.2f} s a sentence", flush=True)


def report_verify(tts: CosyVoice2, jobs: list[tuple[int, str, str]]) -> None:
    for verify in (False, True):
        start = time.perf_counter()
        sound = [tts.speak(text, voice, seed=seed, verify=verify) for seed, text, voice in jobs]
        print(f"verify={verify}: {time.perf_counter() - start:.1f} s for {sum(a.duration for a in sound):.1f} s")
    retried = [segment for audio in sound for segment in audio.segments if segment.tries > 1]
    print(f"sound: {len(retried)} of {len(sound)} retried", *(f"\n  {one.text} {one.differences}" for one in retried))
    planted, caught = Counter[str](), Counter[str]()
    with mock.patch("cosyvoice.engine.retry.MOST_TRIES", 1):  # whatever differs would be tried again
        for index, (seed, text, voice) in enumerate(jobs):
            for fault in FAULTS[index // 2 % 2 :: 2]:
                planted[fault] += 1
                caught[fault] += (is_caught := bool(with_fault(tts, text, voice, fault, seed).differences))
                if not is_caught:
                    print(f"  missed {fault}: {text}", flush=True)
    print(*(f"{fault}: {caught[fault]} of {count} caught" for fault, count in planted.items()), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["words", "verify"])
    parser.add_argument("--whisper", default=DEFAULT_WHISPER)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--seed", type=int, default=200)
    args = parser.parse_args()
    sentences = bundled_sentences()[: args.limit]
    jobs = list(zip(range(args.seed, args.seed + len(sentences)), sentences, cycle(["john", "linda"])))
    with (
        CosyVoice2("demo", whisper=args.whisper) as tts,
        warnings.catch_warnings(action="ignore", category=CosyVoiceWarning),
    ):
        tts.speak("Hello.", timestamps=True)  # loads Whisper
        {"words": report_words, "verify": report_verify}[args.check](tts, jobs)


if __name__ == "__main__":
    main()
