"""Speak a chat model's reply through a LiveKit session, with no room: livekit_session.py MODEL_OR_URL"""

import asyncio
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from livekit import rtc
from livekit.agents import Agent, AgentSession
from livekit.agents.voice.io import AudioOutput, AudioOutputCapabilities

import cosyvoice
from cosyvoice.integrations.livekit import TTS


class Recorder(AudioOutput):
    """Stands where a room's audio track would."""

    def __init__(self) -> None:
        super().__init__(label="recorder", capabilities=AudioOutputCapabilities(pause=False))
        self.frames: list[rtc.AudioFrame] = []

    async def capture_frame(self, frame: rtc.AudioFrame) -> None:
        await super().capture_frame(frame)
        self.frames.append(frame)

    def flush(self) -> None:
        super().flush()
        self.on_playback_finished(playback_position=sum(frame.duration for frame in self.frames), interrupted=False)

    def clear_buffer(self) -> None:
        """Nothing waits to be played."""


async def reply() -> AsyncIterator[str]:
    for piece in ["Hello, your or", "der is ready. Your co", "de is 417."]:
        yield piece


async def main(source: str) -> None:
    tts = TTS(source if "://" in source else cosyvoice.AutoModel(source))
    async with AgentSession(tts=tts, vad=None, turn_handling={"turn_detection": "manual"}) as session:
        session.output.audio = recorder = Recorder()
        await session.start(Agent(instructions=""))
        await session.say(reply())
    Path("livekit.wav").write_bytes(rtc.combine_audio_frames(recorder.frames).to_wav_bytes())


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
