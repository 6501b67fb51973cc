"""Clients for the server's other interfaces, which tell how much audio has come."""

import http.client
import json
import struct
from collections.abc import AsyncGenerator, Generator

import av
from websockets.asyncio.client import connect

from cosyvoice.cli.load import BUSY, Failure, Remote


class Mp3(Remote):
    format = "mp3"

    def durations(self, response: http.client.HTTPResponse) -> Generator[float, None, None]:
        parser = av.CodecContext.create("mp3", "r")
        while data := response.read1(1 << 20):
            if frames := len(parser.parse(data)):
                yield frames * 576 / 24_000


class Opus(Remote):
    format = "opus"

    def durations(self, response: http.client.HTTPResponse) -> Generator[float, None, None]:
        """An Ogg page's header says how many samples have been given by its end."""
        heard = 0
        while data := response.read1(1 << 20):
            page = data.rfind(b"OggS\0")
            if 0 <= page <= len(data) - 14 and (samples := struct.unpack_from("<q", data, page + 6)[0]) > heard:
                yield (samples - heard) / 48_000
                heard = samples


class WebSocket(Remote):
    async def stream(self, text: str, voice: str, seed: int) -> AsyncGenerator[float, None]:
        async with connect(f"ws://{self._host}:{self._port}/v1/audio/speech/stream", proxy=None) as socket:
            await socket.send(json.dumps({"type": "session.config", "voice": voice, "seed": seed}))
            await socket.send(json.dumps({"type": "input.text", "text": text}))
            await socket.send(json.dumps({"type": "session.close"}))
            async for frame in socket:
                if isinstance(frame, bytes):
                    yield len(frame) / 48_000
                elif error := json.loads(frame).get("error"):
                    raise Failure(BUSY if error["code"] == "queue_full" else "500", error["message"])
