"""One model under test, and what its rows share. Each thing is made when a row first needs it."""

import json
import time
import wave
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tools.breadth import inputs
from tools.breadth.floors import RATE

T = TypeVar("T")
VOICE = "breadth"
_NUMBERS = count(1)


@cache
def _recorded() -> np.ndarray:
    from cosyvoice import AutoModel

    with AutoModel("demo", device="cpu") as demo:
        return demo.speak(inputs.RECORDED, seed=inputs.SEED).samples


def speech(size: str) -> np.ndarray:
    """3 s or 30 s in the demo's voice."""
    return np.resize(_recorded(), inputs.RECORDING_SECONDS[size] * RATE)


@dataclass
class Bench:
    model: str
    options: dict[str, Any]
    whisper: str
    package: Path  # the `cosyvoice` folder under test
    scratch: Path
    held: ExitStack
    _known: dict[Hashable, Any] = field(default_factory=dict)

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Made once, so that a time is the same in its own row and in another's floor."""
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    @property
    def flags(self) -> list[str]:
        return ["--model", self.model, "--whisper", self.whisper, "--options", json.dumps(self.options)]

    @cached_property
    def folder(self) -> Path:
        from cosyvoice import download

        if self.model == "demo":
            return self.package / "assets/demo"
        return Path(self.model if Path(self.model).is_dir() else download(self.model))

    @cached_property
    def texts(self) -> inputs.Texts:
        merges = (self.folder / "CosyVoice-BlankEN/merges.txt").read_bytes().splitlines()
        return inputs.PROSE if merges[1:] else inputs.TERSE  # a seeded folder has none

    @property
    def prompt(self) -> tuple[Path, str]:
        """The recording and the transcript of `VOICE`."""
        assets = self.package / "assets"
        return assets / "default_voice.flac", (assets / "default_voice.txt").read_text().strip()

    @cached_property
    def tts(self) -> Any:
        """With `VOICE` saved, and warm."""
        from cosyvoice import AutoModel

        tts = self.held.enter_context(AutoModel(self.model, whisper=self.whisper, **self.options))
        tts.voices.add(VOICE, tts.clone(*self.prompt))
        tts.speak("Go.", VOICE, seed=0)
        list(tts.stream("Go.", VOICE, seed=0))
        return tts

    @cached_property
    def listening_tts(self) -> Any:
        """The same, with Whisper warm too."""
        self.tts.clone(self.prompt[0], transcribe=True)
        return self.tts

    def clock(self) -> Callable[[], tuple[float, float]]:
        """What gives the seconds from now, on the wall and in the engine's stages."""

        def now() -> tuple[float, float]:
            return time.perf_counter(), sum(self.tts.status().busy_seconds.values())

        began = now()
        return lambda: tuple(np.subtract(now(), began).tolist())

    def recordings(self, size: str) -> Callable[[], Path]:
        """What gives a WAV file with another last sample each time, so that no cache knows it."""
        with wave.open(str(path := self.scratch / f"{size}.wav"), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes((speech(size) * 32767).astype("<i2").tobytes())

        def changed() -> Path:
            with path.open("r+b") as file:
                file.seek(-2, 2)
                file.write(next(_NUMBERS).to_bytes(2, "little"))
            return path

        return changed

    def script(self, feature: str, size: str) -> Path:
        """The file of a book or a dub."""
        name, text = ("book.md", self.texts.book) if feature == "book" else ("dub.srt", self.texts.subtitles)
        (path := self.scratch / name).write_text(text(size))
        return path


def new_name() -> str:
    return f"voice-{next(_NUMBERS)}"


def wav_seconds(path: Path) -> float:
    with wave.open(str(path)) as file:
        return file.getnframes() / file.getframerate()
