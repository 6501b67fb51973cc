"""What clients send. Unknown fields are ignored, because clients add their own."""

import asyncio
import base64
import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter, field_validator, model_validator

from cosyvoice.audio.encode import FORMATS
from cosyvoice.server.problems import Problem
from cosyvoice.server.settings import Settings

DEFAULT_VOICE = "default"
_SPARE_VALUES = 10_000  # in a JSON document, for the fields that clients add
_MAX_DIGITS = 40
_WORTH_A_THREAD = 1 << 18  # characters; there, the loop runs between the steps of parsing
_MAX_NAME_CHARS = 256
# Clients of vllm-omni name the language.
_LANGUAGE_CODES = {
    "auto": "auto",
    "chinese": "zh",
    "english": "en",
    "french": "fr",
    "german": "de",
    "italian": "it",
    "japanese": "ja",
    "korean": "ko",
    "portuguese": "pt",
    "russian": "ru",
    "spanish": "es",
}
Name = Annotated[str, Field(max_length=_MAX_NAME_CHARS)]
Format = Annotated[str, Field(json_schema_extra={"enum": [*FORMATS]})]


async def parse_json(document: str | bytes, settings: Settings) -> Any:
    if len(document) < _WORTH_A_THREAD:
        return _parsed(document, settings)
    return await asyncio.to_thread(_parsed, document, settings)


def _parsed(document: str | bytes, settings: Settings) -> Any:
    """Parsing holds the GIL, and what takes long is not a document's size but the number of values in it."""
    most = settings.max_chars_per_request + _SPARE_VALUES  # the marks may all be within its texts
    try:
        text = document if isinstance(document, str) else document.decode(json.detect_encoding(document))
        if len(text) > most and sum(text.count(mark) for mark in ",[{") > most:
            raise Problem(400, f"The JSON has too many values. The limit is {most}.", code="invalid_body")
        return json.loads(text, parse_int=_short_integer)
    except (ValueError, RecursionError) as error:
        raise Problem(400, f"The request must be a JSON object, sent as JSON. {error}.", code="invalid_body") from None


def _short_integer(digits: str) -> int | float:
    """Reading an integer takes quadratic time."""
    return int(digits) if len(digits) <= _MAX_DIGITS else float(digits)


class VoiceId(BaseModel):
    id: Name


class SpeechOptions(BaseModel):
    """Who speaks, how, and in what format."""

    voice: Name | VoiceId = DEFAULT_VOICE
    ref_audio: str | None = Field(default=None, description="A recording to clone, as a base64 data URL.")
    ref_text: str | None = Field(default=None, description="What `ref_audio` says.")
    instructions: str | None = None
    speed: float = Field(default=1.0, ge=0.25, le=4)
    seed: int | None = Field(default=None, ge=-(1 << 63), lt=1 << 64)
    language: Name | None = None
    response_format: Format = "pcm"
    sample_rate: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        return (
            {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )

    @field_validator("response_format")
    @classmethod
    def _known_format(cls, name: str) -> str:
        if name not in FORMATS:
            raise ValueError(f"choose one of {', '.join(FORMATS)}")
        return name

    @field_validator("language")
    @classmethod
    def _language_code(cls, language: str) -> str:
        return _LANGUAGE_CODES.get(language.lower(), language)

    @property
    def voice_name(self) -> str:
        return self.voice.id if isinstance(self.voice, VoiceId) else self.voice

    def recording(self) -> bytes:
        if not self.ref_audio:
            raise Problem(400, "ref_text needs ref_audio.", param="ref_text", code="invalid_value")
        header, _, data = self.ref_audio.partition(";base64,")
        try:
            if header.startswith("data:") and data:
                return base64.b64decode(data.encode("ascii").translate(None, b" \t\n\v\f\r"), validate=True)
        except ValueError:
            pass
        message = "ref_audio must be a data URL (data:audio/wav;base64,...). URLs and paths are never opened."
        raise Problem(400, message, param="ref_audio", code="invalid_value")


class SpeechRequest(SpeechOptions):
    input: str = Field(min_length=1)
    model: str | None = Field(default=None, description="Any name selects the loaded model.")
    response_format: Format = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"


class SessionConfig(SpeechOptions):
    type: Literal["session.config"]


class InputText(BaseModel):
    type: Literal["input.text"]
    text: str


class Command(BaseModel):
    type: Literal["input.done", "input.cancel", "session.close"]


ClientMessage = SessionConfig | InputText | Command
CLIENT_MESSAGES: TypeAdapter[ClientMessage] = TypeAdapter(Annotated[ClientMessage, Field(discriminator="type")])
