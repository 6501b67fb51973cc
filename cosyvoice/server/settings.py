"""What an operator can set. It needs no extra, so that `cosyvoice --help` can show the defaults."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from cosyvoice.errors import InputError

API_KEY_VARIABLE = "COSYVOICE_API_KEY"
METRICS_KEY_VARIABLE = "COSYVOICE_METRICS_KEY"
LOG_FORMATS = ("text", "json", "off")
ANY_ORIGIN = "*"
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/\sA-Z]+")
_KEY = re.compile(r"[!-~]+")
_BYTES_PER_ESCAPED_CHARACTER = 12  # a surrogate pair in JSON, or four percent-encoded bytes
_TEXTS_PER_REQUEST = 3  # the text, a transcript and an instruction
_FRAMING_BYTES = 1 << 16


@dataclass(frozen=True)
class Settings:
    api_key: str | None = field(default=None, repr=False)
    allow_open: bool = False
    open_listings: bool = False
    metrics_key: str | None = field(default=None, repr=False)
    open_metrics: bool = False
    request_log: str = "text"
    allow_origins: Sequence[str] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    max_text_chars: int = 4096
    max_upload_mb: float = 10
    max_connections: int | None = None  # by default, from the model
    drain_seconds: float = 30

    def __post_init__(self) -> None:
        # An empty key is usually an unset shell variable, and must not leave the server open.
        for name, key in [("API", self.api_key), ("metrics", self.metrics_key)]:
            if key is not None and not _KEY.fullmatch(key):
                raise InputError(f"The {name} key must be one or more printable ASCII characters, without spaces.")
        if self.metrics_key and self.open_metrics:
            raise InputError("Metrics have a key or are open, not both. Drop one of the two settings.")
        if self.request_log not in LOG_FORMATS:
            raise InputError(f"request_log must be one of {', '.join(LOG_FORMATS)}, not {self.request_log!r}.")
        for origin in self.allow_origins:
            if origin != ANY_ORIGIN and not _ORIGIN.fullmatch(origin):
                raise InputError(f"{origin!r} is not an origin. Write it like https://example.com:8443, with no path.")
        for name in ("max_text_chars", "max_upload_mb", "max_connections"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be a positive number, not {value}.")
        if not 0 <= self.drain_seconds < math.inf:
            raise InputError(f"drain_seconds must be zero or more, not {self.drain_seconds}.")

    @property
    def is_local_only(self) -> bool:
        """With no key, whoever reaches the server can delete its voices, so other machines need asking for."""
        return self.api_key is None and not self.allow_open

    @property
    def max_upload_bytes(self) -> int:
        return int(self.max_upload_mb * (1 << 20))

    @property
    def max_chars_per_request(self) -> int:
        return _TEXTS_PER_REQUEST * self.max_text_chars

    @property
    def max_form_bytes(self) -> int:
        """Room for the longest texts, with every character escaped."""
        return _BYTES_PER_ESCAPED_CHARACTER * self.max_chars_per_request + _FRAMING_BYTES

    @property
    def max_body_bytes(self) -> int:
        """Room for the largest recording, in base64, beside those."""
        return self.max_upload_bytes * 4 // 3 + self.max_form_bytes
