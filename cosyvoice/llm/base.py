"""What an LM engine offers."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Protocol

from cosyvoice.engine.scheduler import Urgency
from cosyvoice.llm.sampling import Draws
from cosyvoice.models.cosyvoice2.config import LmConfig

CONTEXT_LENGTH = 8192  # holds the longest utterance that the flow can render, with its text


@dataclass(frozen=True)
class LmRequest:
    prompt: list[int]
    draws: Draws
    urgency: Urgency
    continued: bool = False  # a later request will start with this one's prompt and output


class LanguageModel(Protocol):
    """All but `close` is used on the engine's loop."""

    config: LmConfig

    @property
    def ready(self) -> bool:
        """Whether a request would start without waiting for the engine itself."""

    @property
    def alive(self) -> bool:
        """Whether it is ready, or will be again."""

    async def start(self) -> None: ...

    def generate(self, request: LmRequest) -> AsyncGenerator[list[int], None]:
        """Yield tokens as they come, up to `draws.count` or through the first id that is not speech.

        Closing the generator aborts the request.
        """

    def close(self) -> None: ...
