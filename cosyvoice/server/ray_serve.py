"""The server as a Ray Serve application, with one engine in each replica. docs/scaling.md describes it."""

import asyncio
import inspect
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import fields, replace
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from ray import serve

from cosyvoice import AutoModel, CosyVoice2
from cosyvoice.errors import EngineError, InputError
from cosyvoice.server import request_log
from cosyvoice.server.app import create_app
from cosyvoice.server.service import Service
from cosyvoice.server.settings import API_KEY_VARIABLE, METRICS_KEY_VARIABLE, Settings

__all__ = ["build_app"]

_MORE_THAN_A_CARD_HOLDS = 1024  # its own limits are known only once a replica has loaded, and it enforces them
_QUEUED = 256
_HEALTH_CHECK_SECONDS = 5


class _Fleet(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    vllm: bool = False
    options: dict[str, Any] = {}
    num_gpus: float = Field(default=1, ge=0)
    num_cpus: float = Field(default=1, ge=0)
    min_replicas: int = Field(default=1, ge=0)
    max_replicas: int | None = Field(default=None, ge=1)
    target_ongoing_requests: float = Field(default=8, gt=0)


class _Replica:
    def __init__(self, keywords: dict[str, Any], settings: Settings) -> None:
        self._service = Service(AutoModel(**keywords), _with_keys_from_environment(settings))
        self._service.warm_up()
        self._log = ExitStack()
        self._log.enter_context(request_log.to_standard_error())

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service)

    async def check_health(self) -> None:
        if not self._service.engine_alive:
            raise EngineError("The engine has stopped.")

    async def __del__(self) -> None:
        if service := vars(self).pop("_service", None):
            await asyncio.to_thread(service.tts.close)
            service.voices.close()
        if log := vars(self).pop("_log", None):
            log.close()


def build_app(args: Mapping[str, Any]) -> Any:
    """The application builder, for `serve.run(build_app({...}))` or the `import_path` of a Serve config file."""
    own = {field.name for field in fields(Settings)}
    try:
        fleet = _Fleet.model_validate({key: value for key, value in args.items() if key not in own})
        settings = TypeAdapter(Settings).validate_python({key: value for key, value in args.items() if key in own})
    except ValidationError as error:
        faults = "; ".join(": ".join([*map(str, fault["loc"]), fault["msg"]]) for fault in error.errors())
        raise InputError(f"build_app cannot use its arguments. {faults}") from None
    keywords = {"model_dir": fleet.model, "use_vllm": fleet.vllm, **fleet.options}
    known = inspect.signature(CosyVoice2).parameters
    if unknown := keywords.keys() - known.keys():
        raise InputError(f"options has keywords that CosyVoice2 does not take: {', '.join(sorted(unknown))}.")

    # Ray then sends a request to another replica, or holds it, where this one would have refused it.
    room = min(filter(None, [settings.max_connections, keywords.get("max_requests")]), default=_MORE_THAN_A_CARD_HOLDS)
    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="CosyVoice",
        ray_actor_options={"num_gpus": fleet.num_gpus, "num_cpus": fleet.num_cpus},
        autoscaling_config={
            "min_replicas": fleet.min_replicas,
            "max_replicas": fleet.max_replicas or max(fleet.min_replicas, 1),
            "target_ongoing_requests": fleet.target_ongoing_requests,
        },
        max_ongoing_requests=room,
        max_queued_requests=settings.max_connections or _QUEUED,
        backpressure_config={"status_code": 429, "retry_after_s": 1},
        health_check_period_s=_HEALTH_CHECK_SECONDS,
        graceful_shutdown_timeout_s=settings.drain_seconds,
    )
    return deployment.bind(keywords, _with_keys_from_environment(settings))


def _with_keys_from_environment(settings: Settings) -> Settings:
    """Read both where the application is built and on the replica, so that a key set on either is never ignored."""
    return replace(
        settings,
        api_key=settings.api_key or os.environ.get(API_KEY_VARIABLE),
        metrics_key=settings.metrics_key or os.environ.get(METRICS_KEY_VARIABLE),
    )
