"""The ASGI application and its routes: OpenAI's, FunAudioLLM/CosyVoice's, monitoring and the page."""

import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, FastAPI, Form, Request, Response, UploadFile, WebSocket, WebSocketDisconnect
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import FileResponse, PlainTextResponse

from cosyvoice import Voice, __version__
from cosyvoice._assets import DEMO_MODEL
from cosyvoice.audio.encode import FORMATS, media_type
from cosyvoice.server.gate import Gate
from cosyvoice.server.protocol import (
    ERROR_SCHEMA,
    RECORDING_LABEL,
    REQUEST_ID_HEADER,
    Problem,
    SpeechOptions,
    SpeechRequest,
    invalid_fields,
    shutting_down,
)
from cosyvoice.server.service import Service, TheService
from cosyvoice.server.streaming import DIFFERENCES_HEADER, EVENT_STREAM, FINISH_HEADER, Session, SpeechResponse

_STATIC = Path(__file__).parent / "static"
# Stated here, because some systems' own tables call a script plain text, which browsers refuse to run.
_ASSET_TYPES = {".css": "text/css", ".js": "text/javascript"}
_ASSETS = {path.name: path for path in _STATIC.iterdir() if path.suffix in _ASSET_TYPES}
_PAGE_POLICY = "default-src 'self'; img-src data:; media-src blob:; frame-ancestors 'none'; base-uri 'none'"
# Each name is the loaded model; clients offer only the names that are listed.
_MODELS = [
    {"id": name, "object": "model", "created": 0, "owned_by": "cosyvoice"}
    for name in ("cosyvoice2", "tts-1", "tts-1-hd", "gpt-4o-mini-tts")
]
_SPEECH: dict[str, Any] = {"content": {kind: {} for kind in (*map(media_type, FORMATS), EVENT_STREAM)}}
_Text = Annotated[str, Form()]
_Route = TypeVar("_Route", bound=Callable[..., Any])


class _BoundedRequest(Request):
    _whole: bytes | None = None

    async def body(self) -> bytes:
        """Joined off the loop: there, or in a buffer that grows, many uploads at once would all be copied together."""
        if self._whole is None:
            pieces = [piece async for piece in self.stream()]
            self._whole = await self.app.state.service.read_upload(sum(map(len, pieces)), partial(b"".join, pieces))
        return self._whole

    async def json(self) -> Any:
        return await self.app.state.service.parse(await self.body())


class _BoundedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_bounded(request: Request) -> Response:
            return await handle(_BoundedRequest(request.scope, request.receive))

        return handle_bounded


_openai = APIRouter(prefix="/v1", route_class=_BoundedRoute)
_reference = APIRouter(default_response_class=Response, responses={200: {"content": {media_type("pcm"): {}}}})
_own = APIRouter()


def create_app(service: Service) -> FastAPI:
    error: dict[str, Any] = {"description": "An error", "content": {"application/json": {"schema": ERROR_SCHEMA}}}
    app = FastAPI(
        title="cosyvoice-engine",
        version=__version__,
        responses={"4XX": error, "5XX": error},
        docs_url=None,  # these two pages load scripts from other hosts
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.service = service
    for router in (_openai, _reference, _own):
        app.include_router(router)
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _error_response)
    routes = {getattr(route, "path", "") for router in (_openai, _reference, _own) for route in router.routes}
    app.add_middleware(Gate, service.settings, service.clients, service.problem, service.report, routes)
    if origins := service.settings.allow_origins:
        # Outside the gate, so that a preflight needs no key and a page can read a refusal.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Retry-After", REQUEST_ID_HEADER, DIFFERENCES_HEADER, FINISH_HEADER],
        )
    return app


async def _error_response(request: Request, error: Any) -> Response:
    if isinstance(error, RequestValidationError):
        return invalid_fields(error.errors()).response()
    response = (error if isinstance(error, Problem) else Problem(error.status_code, error.detail)).response()
    response.headers.update(error.headers or {})
    return response


# OpenAI's speech API, a WebSocket beside it, and the two listings that Open WebUI reads


@_openai.post("/audio/speech", response_class=Response, responses={200: _SPEECH})
async def create_speech(request: SpeechRequest, service: TheService) -> Response:
    service.check_text(input=request.input)
    find_voice = partial(service.voice_for, request)
    events = request.stream_format == "sse"
    if request.timestamps and not events:
        message = 'Plain audio has no place for timestamps. Set stream_format to "sse".'
        raise Problem(400, message, param="timestamps", code="invalid_value")
    return SpeechResponse(
        service, request.input, find_voice, request, request.voice_label, events=events, stream=request.is_streamed
    )


@_openai.websocket("/audio/speech/stream")
async def stream_speech(socket: WebSocket, service: TheService) -> None:
    with suppress(WebSocketDisconnect):
        await Session(socket, service).run()


# LiveKit opens its connection with a GET of the base URL.
@_openai.get("", include_in_schema=False)
@_openai.get("/", include_in_schema=False)
@_openai.get("/models")
async def list_models() -> dict[str, Any]:
    return {"object": "list", "data": _MODELS}


@_openai.get("/models/{model}")
async def retrieve_model(model: str) -> dict[str, Any]:
    if found := [one for one in _MODELS if one["id"] == model]:
        return found[0]
    raise Problem(404, "No model has that name. GET /v1/models lists them.", param="model", code="model_not_found")


@_openai.get("/audio/models")
async def list_audio_models() -> dict[str, Any]:
    return {"models": _MODELS}


@_openai.get("/audio/voices")
async def list_voices(service: TheService) -> dict[str, Any]:
    listing = await service.voices.listing()
    return {"voices": [{"id": name, "name": name, "built_in": built_in} for name, built_in in listing.items()]}


@_openai.post("/audio/voices")
async def create_voice(
    name: Annotated[str, Form()],
    audio_sample: UploadFile,
    service: TheService,
    ref_text: Annotated[str | None, Form()] = None,
    transcribe: Annotated[bool, Form()] = False,
) -> dict[str, Any]:
    service.check_text(ref_text=ref_text)
    voice = await service.clone(await audio_sample.read(), ref_text, "audio_sample", transcribe)
    with service.blaming("ref_text"):  # faults of the name say so themselves
        await service.voices.save(name, voice)
    saved = {"object": "audio.voice", "id": name, "name": name, "type": "audio_sample", "created_at": int(time.time())}
    return saved | ({"ref_text": voice.transcript} if transcribe else {})


@_openai.delete("/audio/voices/{name}")
async def delete_voice(name: str, service: TheService) -> dict[str, Any]:
    with service.blaming("name"):
        await service.voices.delete(name)
    return {"object": "audio.voice.deleted", "id": name, "deleted": True}


# The routes of FunAudioLLM/CosyVoice's server: form fields in, bare 16-bit samples out


def _by_post_and_get(route: _Route) -> _Route:
    """Its clients send the form as the body of a GET, which OpenAPI cannot describe."""
    _reference.get(f"/{route.__name__}", include_in_schema=False)(route)
    return _reference.post(f"/{route.__name__}")(route)


@_by_post_and_get
async def inference_sft(tts_text: _Text, spk_id: _Text, service: TheService) -> Response:
    async def speaker_vector() -> Voice:
        with service.blaming("spk_id"):
            return (await service.voices.named(spk_id)).speaker_only()

    return _speech(service, tts_text, speaker_vector, voice_label=spk_id)


@_by_post_and_get
async def inference_zero_shot(
    tts_text: _Text, prompt_wav: UploadFile, service: TheService, prompt_text: _Text = ""
) -> Response:
    service.check_text(prompt_text=prompt_text)
    return _speech(service, tts_text, partial(service.clone, await prompt_wav.read(), prompt_text, "prompt_wav"))


@_by_post_and_get
async def inference_cross_lingual(tts_text: _Text, prompt_wav: UploadFile, service: TheService) -> Response:
    return await inference_instruct2(tts_text, prompt_wav, service)


@_by_post_and_get
async def inference_instruct2(
    tts_text: _Text, prompt_wav: UploadFile, service: TheService, instruct_text: _Text = ""
) -> Response:
    service.check_text(instruct_text=instruct_text)
    find_voice = partial(service.clone, await prompt_wav.read(), None, "prompt_wav")
    return _speech(service, tts_text, find_voice, instruct_text)


def _speech(
    service: Service,
    text: str,
    find_voice: Callable[[], Awaitable[Voice]],
    instruction: str = "",
    voice_label: str = RECORDING_LABEL,
) -> Response:
    service.check_text(tts_text=text)
    return SpeechResponse(service, text, find_voice, SpeechOptions(instructions=instruction), voice_label)


# Monitoring, and the page


@_own.head("/health", include_in_schema=False)
@_own.get("/health")
async def health(service: TheService) -> dict[str, str]:
    """Fails once the engine has stopped, which only a restart mends."""
    if not service.engine_alive:
        raise Problem(503, "The engine has stopped.", code="engine_stopped")
    return {"status": "ok"}


@_own.head("/ready", include_in_schema=False)
@_own.get("/ready")
async def ready(service: TheService) -> dict[str, str]:
    """Also fails while the server drains, and while vLLM restarts."""
    if service.clients.draining.is_set():
        raise shutting_down()
    if service.engine_alive and not service.tts.status().ready:
        raise Problem(503, "The engine is restarting.", code="engine_restarting")
    return await health(service)


@_own.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(service: TheService) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@_own.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
async def page() -> Response:
    return FileResponse(_STATIC / "index.html", headers={"Content-Security-Policy": _PAGE_POLICY})


@_own.get("/static/vocabulary.txt", include_in_schema=False)
def vocabulary(service: TheService) -> Response:
    """For the page: the only words that the model knows. Empty for any but the demo."""
    is_demo = Path(service.tts.model_dir) == DEMO_MODEL
    return PlainTextResponse((DEMO_MODEL / "words.txt").read_bytes() if is_demo else "")


@_own.api_route("/static/{name}", methods=["GET", "HEAD"], include_in_schema=False)
async def asset(name: str) -> Response:
    if (path := _ASSETS.get(name)) is None:
        raise HTTPException(404)
    return FileResponse(path, media_type=_ASSET_TYPES[path.suffix], headers={"Cache-Control": "no-cache"})
