"""How soon a chat model's first sentence is heard, when a tool call follows it with no space between.

    python -m tools.agent_latency --model demo

A scripted chat model writes 30 tokens a second, is silent for 3 s, and goes on. Each route gets that text: `astream`,
the WebSocket, and Pipecat and LiveKit Agents with the model and with the server. It prints the time from the sentence's
last token to the first audio. The exit status is 1 if any came only after the call. It needs the `test`, `pipecat` and
`livekit` extras, or `--routes astream websocket`.
"""

import argparse
import asyncio
import json
import statistics
import sys
import time
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import Any

from websockets.asyncio.client import connect

from cosyvoice import AutoModel, CosyVoice2
from tests.server.support import serving

BEFORE, AFTER = ["Please", " hold", " the", " line", "."], ["Your", " order", " is", " ready", "."]
TOKENS_PER_SECOND = 30
TOOL_SECONDS = 3


class Reply:
    """The chat model's, and when it was first heard."""

    def __init__(self) -> None:
        self._called_at = 0.0
        self._heard_at: float | None = None

    async def tokens(self) -> AsyncIterator[str]:
        for token in BEFORE:
            await asyncio.sleep(1 / TOKENS_PER_SECOND)
            self._called_at = time.monotonic()
            yield token
        await asyncio.sleep(TOOL_SECONDS)
        for token in AFTER:
            yield token
            await asyncio.sleep(1 / TOKENS_PER_SECOND)

    def hear(self) -> None:
        self._heard_at = self._heard_at or time.monotonic()

    @property
    def seconds(self) -> float:
        if self._heard_at is None:
            raise RuntimeError("Nothing was spoken.")
        return self._heard_at - self._called_at


async def astream(tts: CosyVoice2, reply: Reply) -> None:
    async for _ in tts.astream(reply.tokens()):
        reply.hear()


async def websocket(url: str, reply: Reply) -> None:
    async def write() -> None:
        async for token in reply.tokens():
            await socket.send(json.dumps({"type": "input.text", "text": token}))
        await socket.send(json.dumps({"type": "session.close"}))

    async with connect(f"ws{url.removeprefix('http')}/v1/audio/speech/stream", proxy=None) as socket:
        writing = asyncio.create_task(write())
        async for frame in socket:
            if isinstance(frame, bytes):
                reply.hear()
        await writing


async def pipecat(source: CosyVoice2 | str, reply: Reply) -> None:
    from pipecat.frames import frames
    from pipecat.pipeline.pipeline import Pipeline
    from pipecat.pipeline.worker import PipelineWorker
    from pipecat.processors.frame_processor import FrameProcessor
    from pipecat.workers.runner import WorkerRunner

    from cosyvoice.integrations.pipecat import CosyVoiceTTSService

    class Output(FrameProcessor):
        async def process_frame(self, frame: Any, direction: Any) -> None:
            await super().process_frame(frame, direction)
            if isinstance(frame, frames.StartFrame):
                started.set()
            elif isinstance(frame, frames.TTSAudioRawFrame):
                reply.hear()
            await self.push_frame(frame, direction)

    started, runner = asyncio.Event(), WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker := PipelineWorker(Pipeline([CosyVoiceTTSService(source), Output()])))
    running = asyncio.create_task(runner.run())
    await started.wait()
    await worker.queue_frame(frames.LLMFullResponseStartFrame())
    async for token in reply.tokens():
        await worker.queue_frame(frames.LLMTextFrame(token))
    await worker.queue_frames([frames.LLMFullResponseEndFrame(), frames.EndFrame()])
    await running


async def livekit(source: CosyVoice2 | str, reply: Reply, **options: Any) -> None:
    from livekit.agents import DEFAULT_API_CONNECT_OPTIONS, Agent, AgentSession, llm

    from cosyvoice.integrations.livekit import TTS
    from examples.livekit_session import Recorder

    class Completion(llm.LLMStream):
        async def _run(self) -> None:
            async for token in reply.tokens():
                self._event_ch.send_nowait(llm.ChatChunk(id="1", delta=llm.ChoiceDelta(content=token)))

    class Scripted(llm.LLM):
        def chat(self, *, chat_ctx: Any, **_: Any) -> Completion:
            return Completion(self, chat_ctx=chat_ctx, tools=[], conn_options=DEFAULT_API_CONNECT_OPTIONS)

    class Output(Recorder):
        async def capture_frame(self, frame: Any) -> None:
            reply.hear()
            await super().capture_frame(frame)

    manual = {"turn_detection": "manual"}
    async with AgentSession(llm=Scripted(), tts=TTS(source), vad=None, turn_handling=manual, **options) as session:
        session.output.audio = Output()
        await session.start(Agent(instructions=""))
        await session.generate_reply(user_input="Where is my order?")


async def livekit_unfiltered(source: CosyVoice2 | str, reply: Reply) -> None:
    """Without LiveKit's Markdown filter, which holds the full stop back."""
    await livekit(source, reply, tts_text_transforms=None)


# Each with the package that it runs, and what it speaks through.
ROUTES = {
    astream: ("cosyvoice-engine", ["model"]),
    websocket: ("cosyvoice-engine", ["server"]),
    pipecat: ("pipecat-ai", ["model", "server"]),
    livekit: ("livekit-agents", ["model", "server"]),
    livekit_unfiltered: ("livekit-agents", ["model", "server"]),
}


async def measure(route: Any, source: CosyVoice2 | str) -> float:
    await route(source, reply := Reply())
    return reply.seconds


def main() -> int:
    names = [route.__name__ for route in ROUTES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="demo")
    parser.add_argument("--routes", nargs="+", choices=names, default=names)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    worst = 0.0
    with AutoModel(args.model) as tts, serving(tts) as server:
        list(tts.stream("Hello."))
        print(f"{'ms from the last token to first audio':56}{'median':>8}{'worst':>8}")
        for route, (package, ways) in ROUTES.items():
            for way in ways if route.__name__ in args.routes else ():
                times = [asyncio.run(measure(route, tts if way == "model" else server.url)) for _ in range(args.runs)]
                label, worst = f"{route.__name__}, {way} ({package} {version(package)})", max(worst, *times)
                print(f"{label:56}{1000 * statistics.median(times):8.0f}{1000 * max(times):8.0f}", flush=True)
    return int(worst >= TOOL_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
