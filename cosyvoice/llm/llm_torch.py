"""The LM on PyTorch. Each step runs all open requests as one batch, new prompts included."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncGenerator, Generator

import torch
from torch import Tensor
from torch.nn import functional as F

from cosyvoice.engine.scheduler import Job, Rank
from cosyvoice.engine.workers import Pool
from cosyvoice.errors import _as_engine_error
from cosyvoice.llm.base import LmRequest
from cosyvoice.llm.sampling import sample_rows
from cosyvoice.models.common.masks import chunk_mask
from cosyvoice.models.common.qwen2 import Decoder, Embedding

_PROMPT_TOKENS_PER_STEP = 512  # no further prompt joins a step past this, so that running requests are not held up


class _Sequence:
    """Written by the worker alone, but for `closed`."""

    def __init__(self, request: LmRequest) -> None:
        self.request = request
        self.ids = list(request.prompt)
        self.drawn: list[int] = []
        self.cache: Tensor | None = None  # [layers, key and value, kv heads, positions, head size]
        self.cached = 0
        self.closed = False
        self.results: asyncio.Queue[int | Exception | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def send(self, result: int | Exception | None) -> None:
        self._loop.call_soon_threadsafe(self.results.put_nowait, result)


class TorchQwen2LM:
    alive = ready = True

    def __init__(self, embedding: Embedding, decoder: Decoder, dtype: torch.dtype, pool: Pool, max_batch: int) -> None:
        self.config = decoder.config
        self._embedding, self._decoder, self._dtype, self._pool = embedding, decoder, dtype, pool
        self._device = decoder.head.norm.weight.device
        self._slots = asyncio.Semaphore(max_batch)
        self._sequences: list[_Sequence] = []
        self._resumable: deque[tuple[list[int], Tensor]] = deque(maxlen=max_batch)
        self._driver: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """There is nothing to wait for: the weights are loaded."""

    def close(self) -> None:
        self._resumable.clear()

    async def generate(self, request: LmRequest) -> AsyncGenerator[list[int], None]:
        async with self._slots:
            sequence = _Sequence(request)
            self._sequences.append(sequence)
            if self._driver is None or self._driver.done():
                self._driver = asyncio.create_task(self._drive())
            try:
                while (result := await sequence.results.get()) is not None:
                    if isinstance(result, Exception):
                        raise result
                    yield [result]
            finally:
                sequence.closed = True
                self._sequences.remove(sequence)

    def _open(self) -> list[_Sequence]:
        return [sequence for sequence in tuple(self._sequences) if not sequence.closed]

    def _urgency(self) -> Rank:
        # Where the flow shares the worker, a request's audio goes before its further tokens.
        ranks = [sequence.request.urgency() for sequence in self._open()]
        return (*min(ranks, default=(-math.inf,)), 1)

    async def _drive(self) -> None:
        while self._open():
            try:
                await self._pool.run(Job(self._run_steps, None, self._urgency, first_stage="lm"))
            except Exception as error:
                for sequence in self._open():
                    self._end(sequence, error)

    def _run_steps(self, _kernels: object, _tasks: list[None]) -> Generator[None, None, list[None]]:
        while waiting := self._open():
            batch, prompt_tokens = [], 0
            for sequence in waiting:
                if sequence.drawn or prompt_tokens < _PROMPT_TOKENS_PER_STEP:
                    batch.append(sequence)
                    prompt_tokens += len(sequence.ids) - sequence.cached
            self._advance(batch)
            yield
        return [None]

    def _advance(self, batch: list[_Sequence]) -> None:
        try:
            tokens = self._next_tokens(batch)
        except Exception as error:
            if len(batch) == 1:
                self._end(batch[0], _as_engine_error("The LM", error))
            else:
                for sequence in batch:  # alone, so that only the one at fault fails
                    self._advance([sequence])
            return
        for sequence, token in zip(batch, tokens, strict=True):
            sequence.cached = len(sequence.ids)
            sequence.ids.append(token)
            sequence.drawn.append(token)
            sequence.send(token)
            if token >= self.config.speech_vocab or len(sequence.drawn) == sequence.request.draws.count:
                if sequence.request.continued and sequence.cache is not None:
                    self._resumable.append((sequence.ids[:-1], sequence.cache))
                self._end(sequence, None)

    @staticmethod
    def _end(sequence: _Sequence, error: Exception | None) -> None:
        sequence.closed = True
        sequence.send(error)

    def _next_tokens(self, batch: list[_Sequence]) -> list[int]:
        caches = [self._cache_of(sequence) for sequence in batch]
        spans = [range(sequence.cached, len(sequence.ids)) for sequence in batch]
        ids = torch.tensor([token for sequence in batch for token in sequence.ids[sequence.cached :]])
        positions = torch.tensor([position for span in spans for position in span], device=self._device)
        hidden = self._decoder(self._embedding(ids).to(self._device), positions, _CachedAttention(caches, spans))
        last_rows = torch.tensor([len(span) for span in spans]).cumsum(0) - 1
        logits = self._decoder.head(hidden[last_rows])
        rows = [(sequence.request.draws, sequence.drawn) for sequence in batch]
        return sample_rows(logits, rows, self.config.sampling, self.config.speech_vocab).tolist()

    def _cache_of(self, sequence: _Sequence) -> Tensor:
        """Allocated once, for the request's whole length, and seeded from the request that it continues."""
        if sequence.cache is None:
            config, length = self.config, len(sequence.ids) + sequence.request.draws.count
            shape = (config.layers, 2, config.kv_heads, length, config.head_size)
            sequence.cache = torch.empty(shape, dtype=self._dtype, device=self._device)
            for index, (ids, cache) in enumerate(self._resumable):
                if len(ids) < len(sequence.ids) and sequence.ids[: len(ids)] == ids:
                    sequence.cached = len(ids)
                    sequence.cache[..., : len(ids), :] = cache[..., : len(ids), :]
                    del self._resumable[index]
                    break
        return sequence.cache


class _CachedAttention:
    """An `Attend` for the new tokens of several sequences, laid end to end."""

    def __init__(self, caches: list[Tensor], spans: list[range]) -> None:
        self._counts = [len(span) for span in spans]
        masks = [chunk_mask(span.start, len(span), 1, caches[0].device) for span in spans]
        self._sequences = list(zip(caches, spans, masks, strict=True))

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries = query.transpose(0, 1).split(self._counts, dim=1)
        entries = torch.stack([key, value]).transpose(1, 2).split(self._counts, dim=2)
        attended = []
        for (cache, span, mask), own_query, entry in zip(self._sequences, queries, entries, strict=True):
            cache[layer, :, :, span.start : span.stop] = entry
            keys, values = cache[layer, :, None, :, : span.stop]
            attended.append(F.scaled_dot_product_attention(own_query[None], keys, values, mask, enable_gqa=True)[0])
        return torch.cat(attended, dim=1).transpose(0, 1)
