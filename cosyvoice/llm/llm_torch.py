"""The LM on PyTorch, in this process. A step serves the most urgent request, and others that can come along."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from cosyvoice.backends.device import finish_work
from cosyvoice.backends.precision import pack_matmuls, quantize_matmuls
from cosyvoice.checkpoint.weights import WeightFile
from cosyvoice.errors import _as_engine_error
from cosyvoice.llm.base import PREFILL_TOKENS, LmRequest, Places, Urgency
from cosyvoice.llm.sampling import sample_rows
from cosyvoice.models.base import Family
from cosyvoice.models.common.attention import chunk_mask
from cosyvoice.models.common.layers import cast_matmuls
from cosyvoice.models.common.qwen2 import Decoder, Embedding

# Runs an iterator to its end, an item whenever it is the most urgent work. All of them run on one thread.
RunSteps = Callable[[Callable[[], Iterator[None]], Callable[[], Urgency]], Awaitable[None]]


class _Sequence:
    """Written by the worker alone, but for `closed`."""

    def __init__(self, request: LmRequest) -> None:
        self.request = request
        self.ids = list(request.prompt)
        self.drawn: list[int] = []
        self.kv_cache: Tensor | None = None  # [layers, key and value, kv heads, positions, head size]
        self.cached = 0
        self.last_piece_at: float | None = None  # while its prompt is being read in pieces
        self.closed = False
        self.results: asyncio.Queue[int | Exception | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def urgency(self) -> Urgency:
        """After each piece, a long prompt queues anew, behind the streams that have run dry or arrived meanwhile."""
        urgency, since = self.request.urgency(), self.last_piece_at
        return urgency if since is None else urgency._replace(due=max(urgency.due, since))

    def send(self, result: int | Exception | None) -> None:
        self._loop.call_soon_threadsafe(self.results.put_nowait, result)

    def end(self, error: Exception | None) -> None:
        self.closed = True
        self.send(error)


_Batch = list[tuple[_Sequence, range]]  # with the positions that the step reads


class TorchQwen2LM:
    alive = ready = True

    def __init__(
        self, family: Family, device: torch.device, dtype: torch.dtype, int8: bool, places: int, run_steps: RunSteps
    ) -> None:
        self.spec = spec = family.lm
        self._device, self._dtype, self._run_steps = device, dtype, run_steps
        self._decoder = decoder = WeightFile(family.folder.lm).build(lambda weights: Decoder(weights, spec))
        cast_matmuls(decoder, dtype)
        decoder.to(device)
        finish_work(device)
        if int8:
            quantize_matmuls(decoder.layers)
        if device.type == "cpu":
            pack_matmuls(decoder)
        # A mapping of its own, so that the pages read above are let go once the layers have been repacked or moved.
        self._embedding = Embedding(WeightFile(family.folder.lm).build(spec.embedding_tables))
        self._places = Places(places)
        self._sequences: list[_Sequence] = []
        self._resumable: deque[tuple[list[int], Tensor]] = deque(maxlen=places)

    @property
    def waiting(self) -> int:
        return self._places.waiting + sum(not sequence.cached for sequence in self._open())

    def describe(self) -> str:
        return f"PyTorch, {self._dtype}"

    async def start(self) -> None:
        """There is nothing to wait for: the weights are loaded."""

    def close(self) -> None:
        self._resumable.clear()

    async def generate(self, request: LmRequest) -> AsyncGenerator[list[int], None]:
        async with self._places.take(request.urgency):
            sequence = _Sequence(request)
            self._sequences.append(sequence)
            driver = asyncio.create_task(self._drive(sequence))
            try:
                while (result := await sequence.results.get()) is not None:
                    if isinstance(result, Exception):
                        raise result
                    self._places.review()
                    yield [result]
            finally:
                sequence.closed = True
                self._sequences.remove(sequence)
                driver.cancel()

    def _open(self) -> list[_Sequence]:
        return [sequence for sequence in tuple(self._sequences) if not sequence.closed]

    async def _drive(self, lead: _Sequence) -> None:
        try:
            await self._run_steps(partial(self._steps, lead), lead.urgency)
        except Exception as error:  # the worker is stuck, and may yet write to any of them
            for sequence in self._open():
                sequence.end(error)

    def _steps(self, lead: _Sequence) -> Iterator[None]:
        while not lead.closed:
            self._step(self._schedule(lead))
            yield

    def _schedule(self, lead: _Sequence) -> list[_Sequence]:
        """One-shot requests never slow a stream's step. A further prompt joins only if all of it still fits."""
        batch, room, for_stream = [], PREFILL_TOKENS, lead.urgency().is_stream
        for sequence in sorted(self._open(), key=lambda one: (one is not lead, one.urgency().due)):
            # One that continues another has mostly been read already, but that shows only in its first step.
            unread = 0 if sequence.drawn else len(sequence.ids) - sequence.cached
            if sequence is lead or (unread <= room and (sequence.urgency().is_stream or not for_stream)):
                batch.append(sequence)
                room = max(room - unread, 0)
        return batch

    def _step(self, sequences: list[_Sequence]) -> None:
        try:
            batch = [(sequence, self._next_positions(sequence)) for sequence in sequences]
            tokens = self._next_tokens(batch) if batch else []
        except Exception as error:
            if len(sequences) == 1:
                sequences[0].end(_as_engine_error("The LM", error))
            else:
                for sequence in sequences:  # alone, so that only the one at fault fails
                    self._step([sequence])
            return
        for (sequence, positions), token in zip(batch, tokens, strict=True):
            sequence.cached = positions.stop
            sequence.last_piece_at = time.monotonic() if sequence.cached < len(sequence.ids) else None
            if sequence.last_piece_at is None and not sequence.closed:
                self._append(sequence, token)

    def _append(self, sequence: _Sequence, token: int) -> None:
        sequence.ids.append(token)
        sequence.drawn.append(token)
        sequence.send(token)
        if token >= self.spec.speech_vocab or len(sequence.drawn) == sequence.request.sampling.count:
            if sequence.request.continued and sequence.kv_cache is not None:
                self._resumable.append((sequence.ids[:-1], sequence.kv_cache))
            sequence.end(None)

    def _next_tokens(self, batch: _Batch) -> list[int]:
        """For a prompt that is still not read to its end, the token means nothing."""
        caches = [sequence.kv_cache for sequence, _ in batch if sequence.kv_cache is not None]
        spans = [span for _, span in batch]
        ids = torch.tensor([token for sequence, span in batch for token in sequence.ids[span.start : span.stop]])
        positions = torch.tensor([position for span in spans for position in span], device=self._device)
        hidden = self._decoder(self._embedding(ids).to(self._device), positions, _CachedAttention(caches, spans))
        last_rows = torch.tensor([len(span) for span in spans]).cumsum(0) - 1
        logits = self._decoder.head(hidden[last_rows])
        rows = [(sequence.request.sampling, sequence.drawn) for sequence, _ in batch]
        return sample_rows(logits, rows, self.spec.sampling, self.spec.speech_vocab).tolist()

    def _next_positions(self, sequence: _Sequence) -> range:
        """The first time, this allocates the whole cache, and seeds it from the request that this one continues."""
        if sequence.kv_cache is None:
            config, length = self.spec.backbone, len(sequence.ids) + sequence.request.sampling.count
            shape = (config.layers, 2, config.kv_heads, length, config.head_size)
            sequence.kv_cache = torch.empty(shape, dtype=self._dtype, device=self._device)
            for index, (ids, kv_cache) in enumerate(self._resumable):
                if len(ids) < len(sequence.ids) and sequence.ids[: len(ids)] == ids:
                    sequence.cached = len(ids)
                    sequence.kv_cache[..., : len(ids), :] = kv_cache[..., : len(ids), :]
                    del self._resumable[index]
                    break
        return range(sequence.cached, min(len(sequence.ids), sequence.cached + PREFILL_TOKENS))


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
