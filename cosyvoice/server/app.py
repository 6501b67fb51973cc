"""The ASGI application: the routes, health, metrics and the page, behind the gate."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import FileResponse, PlainTextResponse

from cosyvoice._assets import DEMO_MODEL
from cosyvoice.server import openai_routes, reference_routes, websocket
from cosyvoice.server.gate import Gate
from cosyvoice.server.problems import (
    ERROR_SCHEMA,
    REQUEST_ID_HEADER,
    Problem,
    invalid_fields,
    request_id,
    shutting_down,
)
from cosyvoice.server.service import Service, TheService
from cosyvoice.server.speech_response import DIFFERENCES_HEADER

_STATIC = Path(__file__).parent / "static"
# Stated here, because some systems' own tables call a script plain text, which browsers refuse to run.
_ASSET_TYPES = {".css": "text/css", ".js": "text/javascript"}
_ASSETS = {path.name: path for path in _STATIC.iterdir() if path.suffix in _ASSET_TYPES}
_PAGE_POLICY = "default-src 'self'; img-src data:; media-src blob:; frame-ancestors 'none'; base-uri 'none'"

_router = APIRouter()


def create_app(service: Service) -> FastAPI:
    error: dict[str, Any] = {"description": "An error", "content": {"application/json": {"schema": ERROR_SCHEMA}}}
    app = FastAPI(
        title="cosyvoice-engine",
        version=version("cosyvoice-engine"),
        responses={"4XX": error, "5XX": error},
        docs_url=None,  # these two pages load scripts from other hosts
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.service = service
    for router in (openai_routes.router, websocket.router, reference_routes.router, _router):
        app.include_router(router)
    for kind in (HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _error_response)
    app.add_middleware(Gate, service=service)
    if origins := service.settings.allow_origins:
        # Outside the gate, so that a preflight needs no key and a page can read a refusal.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Retry-After", REQUEST_ID_HEADER, DIFFERENCES_HEADER],
        )
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return invalid_fields(error.errors()).response()
    if isinstance(error, HTTPException) and not isinstance(error, Problem):
        response = Problem(error.status_code, error.detail).response()
        response.headers.update(error.headers or {})
        return response
    response = request.app.state.service.problem(error).response()
    if not isinstance(error, Problem):  # what no route foresaw is answered from outside the gate
        response.headers[REQUEST_ID_HEADER] = request_id.get()
    return response


@_router.head("/health", include_in_schema=False)
@_router.get("/health")
async def health(service: TheService) -> dict[str, str]:
    """Fails once the engine has stopped, which only a restart mends."""
    if not service.engine_alive:
        raise Problem(503, "The engine has stopped.", code="engine_stopped")
    return {"status": "ok"}


@_router.head("/ready", include_in_schema=False)
@_router.get("/ready")
async def ready(service: TheService) -> dict[str, str]:
    """Also fails while the server drains, and while vLLM restarts."""
    if service.draining.is_set():
        raise shutting_down()
    if service.engine_alive and not service.tts.status().ready:
        raise Problem(503, "The engine is restarting.", code="engine_restarting")
    return await health(service)


@_router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(service: TheService) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@_router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
async def page() -> Response:
    return FileResponse(_STATIC / "index.html", headers={"Content-Security-Policy": _PAGE_POLICY})


@_router.get("/static/vocabulary.txt", include_in_schema=False)
def vocabulary(service: TheService) -> Response:
    """For the page: the only words that the model knows. Empty for any but the demo."""
    is_demo = Path(service.tts.model_dir) == DEMO_MODEL
    return PlainTextResponse((DEMO_MODEL / "words.txt").read_bytes() if is_demo else "")


@_router.api_route("/static/{name}", methods=["GET", "HEAD"], include_in_schema=False)
async def asset(name: str) -> Response:
    if (path := _ASSETS.get(name)) is None:
        raise HTTPException(404)
    return FileResponse(path, media_type=_ASSET_TYPES[path.suffix], headers={"Cache-Control": "no-cache"})
