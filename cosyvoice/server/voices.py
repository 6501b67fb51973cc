"""The voices that requests name, bring, save and delete, with all blocking work kept off the event loop."""

import asyncio
import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from cosyvoice import CosyVoice2, InputError, Voice
from cosyvoice.server.problems import Problem
from cosyvoice.server.schemas import DEFAULT_VOICE

OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)
_CLONES_AT_ONCE = 2
_CLONES_KEPT = 32


class ServedVoices:
    def __init__(self, tts: CosyVoice2, aliases: Mapping[str, str]) -> None:
        self._tts, self._voices, self._aliases = tts, tts.voices, aliases
        # A pool of its own, so that a burst of uploads delays no stream.
        self._cloning = ThreadPoolExecutor(_CLONES_AT_ONCE, "cosyvoice-clone")
        self._clones: dict[tuple[bytes, str | None, bool], Voice] = {}  # least recently used first

    async def listing(self) -> dict[str, bool]:
        """Each name, and whether it is built in."""
        return await asyncio.to_thread(
            lambda: {name: self._is_built_in(name) for name in [*self._voices.list(), *self._aliases]}
        )

    async def named(self, name: str) -> Voice:
        return await asyncio.to_thread(self._find, name)

    async def cloned(self, recording: bytes, transcript: str | None, transcribe: bool) -> Voice:
        """Remembered, because many clients send the same recording with every sentence."""
        key = (await asyncio.to_thread(hashlib.sha256, recording)).digest(), transcript, transcribe
        voice = self._clones.pop(key, None)
        if voice is None:
            cloning = self._cloning.submit(self._tts.clone, recording, transcript, transcribe=transcribe)
            voice = await asyncio.wrap_future(cloning)
        self._clones[key] = voice
        if len(self._clones) > _CLONES_KEPT:
            del self._clones[next(iter(self._clones))]
        return voice

    async def save(self, name: str, voice: Voice) -> None:
        await asyncio.to_thread(self._save, name, voice)

    async def delete(self, name: str) -> None:
        await asyncio.to_thread(self._delete, name)
        self._clones.clear()  # a deleted voice should not linger

    def close(self) -> None:
        self._cloning.shutdown(cancel_futures=True)

    def _exists(self, name: str) -> bool:
        return name in self._tts.frontend.spk2info or name in self._voices.saved

    def _is_built_in(self, name: str) -> bool:
        """Whether it comes from the model, the package or a flag, so that no client can delete it."""
        return name in self._aliases or name in self._tts.frontend.spk2info or name not in self._voices.saved

    def _find(self, name: str) -> Voice:
        name = self._aliases.get(name, name)
        return self._voices.get(DEFAULT_VOICE if name in OPENAI_VOICES and not self._exists(name) else name)

    def _save(self, name: str, voice: Voice) -> None:
        try:
            if name not in self._aliases:
                return self._voices.add(name, voice)
        except InputError:
            if not self._exists(name):  # asked only now, since another request or process may have just saved it
                raise
        remedy = "Choose another name" if self._is_built_in(name) else "Choose another name, or delete it first"
        message = f"A voice named {name!r} exists. {remedy}."
        raise Problem(409, message, param="name", code="voice_exists")

    def _delete(self, name: str) -> None:
        try:
            self._voices.remove(name)
        except InputError:
            if self._exists(name):
                raise
            message = f"There is no saved voice named {name!r}."
            raise Problem(404, message, param="name", code="voice_not_found") from None
