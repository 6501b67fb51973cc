"""The API's messages: the fields that clients send, and errors in OpenAI's form."""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, field_validator, model_validator
from starlette.exceptions import HTTPException
from starlette.responses import Response

from cosyvoice.audio.encode import FORMATS
from cosyvoice.server.settings import Settings

REQUEST_ID_HEADER = "x-request-id"

_RETRY_AFTER = {"Retry-After": "1"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY_AFTER, 503: _RETRY_AFTER}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_MAX_MESSAGE_CHARS = 1000  # a message may quote the request
_FIELD_TYPES = {"message": "string", "type": "string", "param": ["string", "null"], "code": ["string", "null"]}
_FIELDS_SCHEMA = {
    "required": [*_FIELD_TYPES],
    "properties": {key: {"type": kind} for key, kind in _FIELD_TYPES.items()},
}
ERROR_SCHEMA = {"type": "object", "required": ["error"], "properties": {"error": {"type": "object", **_FIELDS_SCHEMA}}}

DEFAULT_VOICE = "default"
RECORDING_LABEL = "(recording)"
_SPARE_VALUES = 10_000  # in a JSON document, for the fields that clients add
_MAX_DIGITS = 40
_MAX_NAME_CHARS = 256
_MAX_ENTRIES = 100
_MAX_ENTRY_CHARS = 100  # of a pronunciation, which a text may ask for many times
# How other servers are told who speaks. To ignore one would be to answer in the wrong voice.
_OTHER_VOICE_FIELDS = (
    *("speaker_id", "speaker_embedding", "speaker_wav", "spk_id", "zero_shot_spk_id", "voice_id"),
    *("voice_name", "reference_id", "reference_audio", "ref_audio_path", "prompt_audio", "prompt_wav"),
)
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
_Entry = Annotated[str, Field(max_length=_MAX_ENTRY_CHARS)]
Format = Annotated[str, Field(json_schema_extra={"enum": [*FORMATS]})]


class Problem(HTTPException):
    """An HTTPException, since FastAPI turns anything else that is raised while it reads a body into a plain 400."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message[:_MAX_MESSAGE_CHARS], _HEADERS.get(status))
        self.param, self.code = param, code

    def fields(self) -> dict[str, str | None]:
        kind = "server_error" if self.status_code >= 500 else _TYPES.get(self.status_code, "invalid_request_error")
        return {"message": self.detail, "type": kind, "param": self.param, "code": self.code}

    def response(self) -> Response:
        # Escaped to ASCII, because a quoted request may hold a lone surrogate.
        return Response(json.dumps({"error": self.fields()}), self.status_code, self.headers, "application/json")


def shutting_down() -> Problem:
    return Problem(503, "The server is shutting down.", code="shutting_down")


def invalid_fields(errors: Sequence[Mapping[str, Any]]) -> Problem:
    """The first of pydantic's errors, whose location starts with the part of the request or the message's type."""
    error = errors[0]
    field = next((name for name in error["loc"][1:2] if isinstance(name, str)), None)
    if field is None:
        return Problem(400, f"The request must be a JSON object, sent as JSON. {error['msg']}.", code="invalid_body")
    return Problem(400, f"{field}: {error['msg'].removeprefix('Value error, ')}.", param=field, code="invalid_value")


def parse_json(document: str | bytes, settings: Settings) -> Any:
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


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _merged(fields: dict[str, Any], more: dict[str, Any], source: str) -> dict[str, Any]:
    if twice := [key for key in more if fields.get(key, more[key]) != more[key]]:
        raise Problem(400, f"{twice[0]} is given twice, once in {source}.", param=source, code="invalid_value")
    return fields | more


def _reference(references: Any) -> dict[str, Any]:
    """sglang-omni's form of `ref_audio` and `ref_text`."""
    match references:
        case [{**one}] if str(audio := one.get("audio_path") or one.get("audio")).startswith("data:"):
            return _given({"ref_audio": audio, "ref_text": one.get("text")})
    message = "references must be one object whose audio_path is a data URL. URLs and paths are never opened."
    raise Problem(400, message, param="references", code="invalid_value")


def _refuse_any(fields: dict[str, Any], names: tuple[str, ...], remedy: str) -> None:
    for name in names:
        if fields.get(name) not in (None, "", [], {}):
            raise Problem(400, f"{name} cannot choose the voice here. {remedy}", param=name, code="invalid_value")


class VoiceId(BaseModel):
    id: Name


class SpeechOptions(BaseModel):
    """Who speaks, how, and in what format. Unknown fields are ignored, unless they name a voice."""

    voice: Name | VoiceId = DEFAULT_VOICE
    ref_audio: str | None = Field(default=None, description="A recording to clone, as a base64 data URL.")
    ref_text: str | None = Field(default=None, description="What `ref_audio` says.")
    transcribe: bool = Field(default=False, description="Have Whisper write `ref_text`.")
    instructions: str | None = None
    speed: float = Field(default=1.0, ge=0.25, le=4)
    seed: int | None = Field(default=None, ge=-(1 << 63), lt=1 << 64)
    volume: float = Field(default=1.0, ge=0, le=2)
    language: Name | None = None
    pronunciations: dict[_Entry, _Entry] | None = Field(
        default=None, max_length=_MAX_ENTRIES, description="What to say in place of certain words."
    )
    paragraph_pause: float | None = Field(default=None, ge=0, le=10, description="In seconds.")
    verify: bool = Field(default=False, description="Listen to each segment, and retry one that is wrong.")
    timestamps: bool = Field(default=False, description="Give each word's times, in events or on the WebSocket.")
    response_format: Format = "pcm"
    sample_rate: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _in_our_form(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = _given(fields)
        if isinstance(session := fields.get("session"), dict):
            fields = _merged(fields, _given(session), "session")
        if speaker := fields.get("speaker"):
            fields = _merged(fields, {"voice": speaker}, "speaker")
        if isinstance(format := fields.get("format"), str):  # as `audio.start` calls it
            fields = _merged(fields, {"response_format": format}, "format")
        if references := fields.get("references"):
            fields = _merged(fields, _reference(references), "references")
        _refuse_any(fields, _OTHER_VOICE_FIELDS, "Send a name as voice, or a recording as ref_audio.")
        return fields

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

    @property
    def voice_label(self) -> str:
        """For the log, once the voice has been found: any other name could be any text."""
        return RECORDING_LABEL if self.ref_audio else self.voice_name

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
    duration: float | None = Field(default=None, ge=0.02, le=1e6, description="Fit the speech to so many seconds.")
    response_format: Format = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"
    stream: bool | None = Field(
        default=None, description="False sends a finished file, which is the default for wav and flac alone."
    )

    @property
    def is_streamed(self) -> bool:
        """The header of a WAV or a FLAC states its length, which is false or missing in a stream."""
        return self.response_format not in ("wav", "flac") if self.stream is None else self.stream


class SessionConfig(SpeechOptions):
    model_config = ConfigDict(frozen=True)

    type: Literal["session.config"]
    interleave: bool = False
    max_buffer_delay_ms: float = Field(default=1500, ge=0, le=1e6)
    report_progress: bool = False


NO_CONFIG = SessionConfig(type="session.config")


class _AfterConfig(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _names_no_voice(cls, fields: dict[str, Any]) -> dict[str, Any]:
        _refuse_any(
            fields,
            ("voice", "speaker", "ref_audio", "references", *_OTHER_VOICE_FIELDS),
            "Send a session.config first.",
        )
        return fields


class InputText(_AfterConfig):
    type: Literal["input.text"]
    text: str
    flush: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _flush_needs_no_text(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {"text": "", **fields} if fields.get("flush") else fields


class Command(_AfterConfig):
    type: Literal["input.done", "input.cancel", "session.close"]


ClientMessage = SessionConfig | InputText | Command
CLIENT_MESSAGES: TypeAdapter[ClientMessage] = TypeAdapter(Annotated[ClientMessage, Field(discriminator="type")])
