"""OpenAI's speech API, and the two listings that Open WebUI reads."""

import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Form, Request, Response, UploadFile
from fastapi.routing import APIRoute

from cosyvoice.audio.encode import FORMATS, media_type
from cosyvoice.server.problems import Problem
from cosyvoice.server.schemas import SpeechRequest, parse_json
from cosyvoice.server.service import TheService
from cosyvoice.server.speech_response import EVENT_STREAM, SpeechResponse

# Each name is the loaded model; clients offer only the names that are listed.
_MODELS = [
    {"id": name, "object": "model", "created": 0, "owned_by": "cosyvoice"}
    for name in ("cosyvoice2", "tts-1", "tts-1-hd", "gpt-4o-mini-tts")
]
_SPEECH: dict[str, Any] = {"content": {kind: {} for kind in (*map(media_type, FORMATS), EVENT_STREAM)}}


class _BoundedRequest(Request):
    async def json(self) -> Any:
        return await parse_json(await self.body(), self.app.state.service.settings)


class _BoundedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_bounded(request: Request) -> Response:
            return await handle(_BoundedRequest(request.scope, request.receive))

        return handle_bounded


router = APIRouter(prefix="/v1", route_class=_BoundedRoute)


@router.post("/audio/speech", response_class=Response, responses={200: _SPEECH})
async def create_speech(request: SpeechRequest, service: TheService) -> Response:
    service.check_text(input=request.input)
    find_voice = partial(service.voice_for, request)
    events = request.stream_format == "sse"
    if request.timestamps and not events:
        message = 'Plain audio has no place for timestamps. Set stream_format to "sse".'
        raise Problem(400, message, param="timestamps", code="invalid_value")
    return SpeechResponse(service, request.input, find_voice, request, events=events, stream=request.stream)


# LiveKit opens its connection with a GET of the base URL.
@router.get("", include_in_schema=False)
@router.get("/", include_in_schema=False)
@router.get("/models")
async def list_models() -> dict[str, Any]:
    return {"object": "list", "data": _MODELS}


@router.get("/audio/models")
async def list_audio_models() -> dict[str, Any]:
    return {"models": _MODELS}


@router.get("/audio/voices")
async def list_voices(service: TheService) -> dict[str, Any]:
    listing = await service.voices.listing()
    return {"voices": [{"id": name, "name": name, "built_in": built_in} for name, built_in in listing.items()]}


@router.post("/audio/voices")
async def create_voice(
    name: Annotated[str, Form()],
    audio_sample: UploadFile,
    service: TheService,
    ref_text: Annotated[str | None, Form()] = None,
    transcribe: Annotated[bool, Form()] = False,
) -> dict[str, Any]:
    service.check_text(ref_text=ref_text)
    voice = await service.clone(await audio_sample.read(), ref_text, "audio_sample", transcribe)
    with service.blaming("name"):
        await service.voices.save(name, voice)
    saved = {"object": "audio.voice", "id": name, "name": name, "type": "audio_sample", "created_at": int(time.time())}
    return saved | ({"ref_text": voice.transcript} if transcribe else {})


@router.delete("/audio/voices/{name}")
async def delete_voice(name: str, service: TheService) -> dict[str, Any]:
    with service.blaming("name"):
        await service.voices.delete(name)
    return {"object": "audio.voice.deleted", "id": name, "deleted": True}
