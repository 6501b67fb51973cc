"""Speak a chat model's reply through a Pipecat pipeline at a telephone's rate: pipecat_pipeline.py MODEL_OR_URL"""

import asyncio
import sys
import wave

from pipecat.frames.frames import (
    EndFrame,
    Frame,
    LLMFullResponseEndFrame,
    LLMFullResponseStartFrame,
    LLMTextFrame,
    TTSAudioRawFrame,
)
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.workers.runner import WorkerRunner

import cosyvoice
from cosyvoice.integrations.pipecat import CosyVoiceTTSService

RATE = 8000


class Recorder(FrameProcessor):
    """Stands where `transport.output()` would."""

    def __init__(self, file: wave.Wave_write) -> None:
        super().__init__()
        self._file = file

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, TTSAudioRawFrame):
            self._file.writeframes(frame.audio)
        await self.push_frame(frame, direction)


async def main(source: str) -> None:
    tts = CosyVoiceTTSService(source if "://" in source else cosyvoice.AutoModel(source))
    with wave.open("pipecat.wav", "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        worker = PipelineWorker(Pipeline([tts, Recorder(file)]), params=PipelineParams(audio_out_sample_rate=RATE))
        reply = map(LLMTextFrame, ["Hello, your or", "der is ready. Your co", "de is 417."])
        await worker.queue_frames([LLMFullResponseStartFrame(), *reply, LLMFullResponseEndFrame(), EndFrame()])
        runner = WorkerRunner()
        await runner.add_workers(worker)
        await runner.run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
