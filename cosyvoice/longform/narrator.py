"""The one loop: a script's sentences are spoken side by side, or found in the cache, and come back in order."""

import hashlib
import json
import os
import queue
import random
import re
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import cosyvoice
from cosyvoice._concurrency import start_thread
from cosyvoice.audio.loudness import with_loudness
from cosyvoice.audio.silence import speech_bounds
from cosyvoice.errors import BusyError, CosyVoiceWarning, InputError
from cosyvoice.longform.cache import TakeCache
from cosyvoice.longform.script import Item

if TYPE_CHECKING:
    from cosyvoice import Audio, CosyVoice2, Sentence, TimedSegment, Voice

_PARAGRAPH_SECONDS = 0.8  # at speed 1
FRAME_SECONDS = 0.02
_MOST_CALLS = 128  # which fill a card's batches; more would only hold memory
_MOST_FITS = 3  # a break does not shrink with the speech, so one may not do
_DEFAULTS = {"text_frontend": True, "verify": False, "timestamps": False}
_END_OF_PROMPT = "<|endofprompt|>"
Take = tuple[Item, Callable[[], "Audio | float"]]  # the call waits for speech, or gives the seconds of a pause


@dataclass(frozen=True)
class _Line:
    """What is spoken and cached as one: a sentence, or all of an item that must fit a time."""

    sentences: list["Sentence"]
    whole: str | None
    voice: "Voice"
    options: dict[str, Any]


class Narrator:
    """Speaks scripts for `write_file` and `write_folder`, one at a time.

    Args:
        tts, voice, options: The model, and the voice and keywords of `speak`.
        speakers: A voice for each of the script's speakers, whatever their case. The others get `voice`.
        cache: Where takes are kept. Without `resume`, all are made anew and replace those there.
        retake: Resume, but make again each sentence that holds one of these phrases.
        loudness: Bring each sentence to so many LUFS.
        max_speed: The most that a timed item is sped up.
        transcribe: Have the listener write or check the transcripts of the items' recordings.
        stream: Give audio as it is made, with no cache, loudness or retries.
    """

    def __init__(
        self,
        tts: "CosyVoice2",
        voice: "Voice | str | None" = None,
        *,
        speakers: Mapping[str, "Voice | str"] = {},
        cache: TakeCache | None = None,
        resume: bool = False,
        retake: Iterable[str] = (),
        loudness: float | None = None,
        max_speed: float = 1.5,
        transcribe: bool = False,
        stream: bool = False,
        **options: Any,
    ) -> None:
        self._retake = {" ".join(phrase.split()): False for phrase in ([retake] if isinstance(retake, str) else retake)}
        self.tts, self.resume, self.loudness = tts, resume or bool(self._retake), loudness
        if not 0.25 <= max_speed <= 4 or not (loudness is None or -40 <= loudness <= -10):
            raise InputError("The greatest speed must be from 0.25 to 4, and the loudness from -40 to -10 LUFS.")
        if stream and (self.resume or loudness is not None):
            raise InputError("A stream cannot be resumed or given a loudness. Leave out one of them.")
        list(tts.sentences("", voice, **options))  # a bad option is no item's fault
        if options.get("paragraph_pause") is None:
            options["paragraph_pause"] = _PARAGRAPH_SECONDS / options.get("speed", 1)
        self.options, self._max_speed, self._transcribe, self._stream = options, max_speed, transcribe, stream
        self._cache = cache or (TakeCache() if self.resume else None)
        parts = {name.casefold(): one for name, one in speakers.items()} | {"": voice or "default"}
        self.names: dict[str, str | None] = {name: one for name, one in parts.items() if isinstance(one, str)}
        self._parts = {name: tts.voices.get(one) if isinstance(one, str) else one for name, one in parts.items()}
        self._voices: dict[tuple[Any, ...], Voice] = {}
        self._lock, self._making = threading.Lock(), weakref.WeakValueDictionary[str, Any]()

    def takes(self, items: Iterable[Item]) -> Generator[Take, None, None]:
        """At least one for each item. An item's error is raised by its call, so that the others can go on."""
        if self._stream:
            for item in items:
                if item.start is not None:
                    raise InputError("A timed track cannot be streamed.")
                is_cut = isinstance(item.text, str) and self.options.get("text_frontend", True)
                text: Any = [item.text] if is_cut else item.text  # pieces go by sentence, which is the size of a cue
                for chunk in self.tts.stream(text, self._voice(item), **self._options(item)):
                    yield item, partial(replace, chunk)
                yield item, lambda: 0.0
            return
        # So many calls are open, and more may be finished behind one that is slow.
        calls = min(self.tts.max_requests, _MOST_CALLS)
        slots, room = threading.Semaphore(calls), threading.Semaphore(3 * calls)
        ahead, has_left = queue.SimpleQueue[Take | None](), threading.Event()

        def plan() -> None:  # on a thread, so that what is finished need not wait for text that is still to come
            try:
                for item in items:
                    for line in self._lines(item):
                        if room.acquire() and slots.acquire() and has_left.is_set():
                            return
                        call = start_thread(partial(self._speak, line, item), "cosyvoice-call")
                        call.add_done_callback(lambda _: slots.release())
                        ahead.put((item, call.result))
            finally:
                ahead.put(None)

        planning = start_thread(plan, "cosyvoice-plan")
        try:
            for take in iter(ahead.get, None):
                yield take
                room.release()
            planning.result()
        finally:
            has_left.set()  # the calls that are open go on into the cache, unless the model is closed
            room.release()
            if self._cache:
                self._cache.trim()
        if not all(self._retake.values()):
            warnings.warn("A phrase to retake is in no sentence. Give it as written.", CosyVoiceWarning, stacklevel=1)

    def identity(self, item: Item) -> tuple[list[str], bool]:
        """What differs whenever the item's speech would, and whether some of it is to be retaken."""
        lines = list(self._lines(item))
        keys = [self._key(line) if isinstance(line, _Line) else str(line) for line in lines]
        return keys, sum(self._is_retaken(line) for line in lines if isinstance(line, _Line)) > 0

    def with_preamble(self, items: list[Item]) -> list[Item]:
        """CosyVoice3's preamble at the head of a document holds for all of it."""
        head, marker, _ = str(items[0].text if items[1:] and items[0].options is None else "").partition(_END_OF_PROMPT)
        if not (marker and any(one.preamble for one in self.tts.sentences(f"{head}{marker}Hi."))):
            return items
        return [one if marker in str(one.text) else replace(one, text=f"{head}{marker}{one.text}") for one in items]

    def voice_name(self, item: Item) -> str | None:
        return item.voice or self.names.get((item.speaker or "").casefold(), self.names.get(""))

    def _voice(self, item: Item) -> "Voice":
        if not (item.voice or item.transcript):
            return self._parts.get((item.speaker or "").casefold(), self._parts[""])
        if (key := (item.voice, item.transcript, item.file.parent if item.file else Path())) not in self._voices:
            self._voices[key] = find_voice(self.tts, *key, self._transcribe)
        return self._voices[key]

    def _options(self, item: Item) -> dict[str, Any]:
        own = item.options or {}
        return {"speed": 1.0, **self.options, **({"speed": 1.0} if "duration" in own else {}), **own}

    def _lines(self, item: Item) -> Iterator[_Line | float | InputError]:
        try:
            voice, options, sentence = self._voice(item), self._options(item), None
            if item.start is None and options.get("duration") is None:
                for sentence in self.tts.sentences(item.text, voice, **options):
                    yield _Line([sentence], None, voice, options) if sentence.text else float(sentence.pause or 0)
            else:
                found = list(self.tts.sentences(text := "".join(item.text), voice, **options))
                if found or item.start is None:  # nothing cannot fill a duration, which is an error
                    yield _Line(found, text, voice, options)
            if not sentence:
                yield 0.0
        except InputError as error:
            yield error

    def _key(self, line: _Line) -> str:
        is_written = line.whole is not None or line.options.get("timestamps")  # then the take holds the written words
        text = [(one.preamble, one.text, one.pause, one.source_text if is_written else "") for one in line.sentences]
        asked = {name: value for name, value in (_DEFAULTS | line.options).items() if value is not None}
        asked |= dict.fromkeys(("paragraph_pause", "pronunciations"))  # they show in the text
        asked["speed"] = float(asked["speed"])
        key = json.dumps([text, line.voice.fingerprint, asked, self.tts.fingerprint], sort_keys=True, default=str)
        return hashlib.sha256(key.encode()).hexdigest()[:40]

    def _is_retaken(self, line: _Line) -> bool:
        text, edge = " ".join(one.source_text for one in line.sentences), "[0-9A-Za-zÀ-ӿ]"  # "bus" is not in "busy"
        found = [one for one in self._retake if one and re.search(f"(?<!{edge}){re.escape(one)}(?!{edge})", text)]
        self._retake.update(dict.fromkeys(found, True))
        return bool(found)

    def _speak(self, line: _Line | float | InputError, item: Item) -> "Audio | float":
        if isinstance(line, InputError):
            raise line
        if not isinstance(line, _Line):
            return line
        audio, seed = self._take(line, self._is_retaken(line))
        for _ in range(_MOST_FITS):  # one seed gives each speed the same speech
            if item.start is None or item.end is None or (speed := line.options["speed"]) >= self._max_speed:
                break
            start, end = speech_bounds(audio.samples, audio.sample_rate)
            if (seconds := (end - start) / audio.sample_rate) <= (room := item.end - item.start):
                break
            speed = min(speed * seconds / max(room - FRAME_SECONDS, FRAME_SECONDS), self._max_speed)
            audio, _ = self._take(line := replace(line, options=line.options | {"seed": seed, "speed": speed}), False)
        if self.loudness is None:
            return audio
        return replace(audio, samples=with_loudness(audio.samples, audio.sample_rate, self.loudness))

    def _take(self, line: _Line, anew: bool) -> tuple["Audio", int]:
        key = self._key(line)
        with self._lock:
            making = self._making.setdefault(key, threading.Lock())
        with making:  # equal sentences share a take, as they will when the run is resumed
            if not (take := self._cache and self._cache.get(key, from_earlier=self.resume and not anew)):
                seed = line.options.get("seed")
                options: Any = line.options | {"seed": random.getrandbits(62) if anew or seed is None else seed}
                audio = self._make(line, options)
                blank = {"source_text": ""} if line.whole is None else {}
                facts = {"seed": options["seed"], "segments": [asdict(one) | blank for one in audio.segments]}
                take = np.round(audio.samples * 2**15).clip(-(2**15), 2**15 - 1).astype(np.int16), facts
                if self._cache:
                    self._cache.put(key, *take)
        written = {"source_text": line.sentences[0].source_text} if line.whole is None else {}
        segments = tuple(segment_from(one | written) for one in take[1]["segments"])
        return cosyvoice.Audio(take[0] / np.float32(2**15), self.tts.sample_rate, segments=segments), take[1]["seed"]

    def _make(self, line: _Line, options: dict[str, Any]) -> "Audio":
        while True:
            try:
                if line.whole is None:
                    return self.tts.speak_sentence(line.sentences[0], line.voice, **options)
                return self.tts.speak(line.whole, line.voice, **options)
            except BusyError:  # the model has other callers too
                time.sleep(0.1)


def segment_from(fields: dict[str, Any]) -> "TimedSegment":
    """The reverse of `asdict`."""
    kinds: dict[str, Any] = {"words": cosyvoice.TimedWord, "differences": cosyvoice.Difference}
    inner: Any = {name: tuple(kinds[name](**one) for one in fields[name]) for name in kinds if fields[name] is not None}
    return cosyvoice.TimedSegment(**fields | inner)


def find_voice(tts: "CosyVoice2", name: str | None, transcript: str | None, folder: Path, transcribe: bool) -> "Voice":
    """`name` may be a recording's path, from `folder`."""
    if path := _recording(tts, name, folder):
        return tts.clone(path, transcript, transcribe=transcribe)
    if transcript:
        raise InputError("A transcript describes a recording: give that file as --voice, or as the row's voice.")
    return tts.voices.get(name or "default")


def voice_file(tts: "CosyVoice2", name: str | None, folder: Path) -> Path | None:
    """The recording or saved voice that `find_voice` reads."""
    saved, name = tts.voices.saved, name or "default"
    return saved.path(name) if name in saved else _recording(tts, name, folder)


def _recording(tts: "CosyVoice2", name: str | None, folder: Path) -> Path | None:
    if not name or name in tts.voices.list():
        return None
    return path if (path := folder / os.path.expanduser(name)).suffix or os.path.isfile(path) else None
