"""The routes of FunAudioLLM/CosyVoice's server: form fields in, bare 16-bit samples out."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Form, Response, UploadFile

from cosyvoice import Voice
from cosyvoice.audio.encode import media_type
from cosyvoice.server.schemas import SpeechOptions
from cosyvoice.server.service import Service, TheService
from cosyvoice.server.speech_response import SpeechResponse

_Text = Annotated[str, Form()]
_Route = TypeVar("_Route", bound=Callable[..., Any])

router = APIRouter(default_response_class=Response, responses={200: {"content": {media_type("pcm"): {}}}})


def _by_post_and_get(route: _Route) -> _Route:
    """Its clients send the form as the body of a GET, which OpenAPI cannot describe."""
    router.get(f"/{route.__name__}", include_in_schema=False)(route)
    return router.post(f"/{route.__name__}")(route)


@_by_post_and_get
async def inference_sft(tts_text: _Text, spk_id: _Text, service: TheService) -> Response:
    async def speaker_vector() -> Voice:
        with service.blaming("spk_id"):
            return (await service.voices.named(spk_id)).speaker_only()

    return _speech(service, tts_text, speaker_vector)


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


def _speech(service: Service, text: str, find_voice: Callable[[], Awaitable[Voice]], instruction: str = "") -> Response:
    service.check_text(tts_text=text)
    return SpeechResponse(service, text, find_voice, SpeechOptions(instructions=instruction, response_format="pcm"))
