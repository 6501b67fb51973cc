"""Real vLLM: one engine on the greedy model, and one on the sampled model."""

import math
import os
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from itertools import islice

import numpy as np
import psutil
import pytest
import torch

from cosyvoice import CosyVoice2, EngineError
from cosyvoice.api.tts import SpeechOptions
from cosyvoice.llm.vllm import frontend
from cosyvoice.models.base import LmPrompt
from tests.support.conformance import CASES, check_case
from tests.support.lm import NO_PROMPT, check_expected_tokens, generate, generate_all
from tests.support.speech import before_each_batch, joined, wait_until

LONG = "This goes on for a good while longer, and then for some more, and more."


def engine_core(tts):
    return psutil.Process(tts._engine.parts.lm._process.core_pids[0])


@pytest.mark.filterwarnings("ignore:The transcript is too short")
def test_a_whole_life_matches_the_reference_and_leaves_nothing(small_model, stages, tmp_path):
    before = dict(os.environ), torch.get_num_threads(), torch.get_rng_state().tolist()
    main = sys.modules["__main__"].__spec__
    with ThreadPoolExecutor(1) as threads:
        loading, seen = threads.submit(CosyVoice2, small_model, use_vllm=True, device="cpu"), []
        while wait([loading], 0.05).not_done:  # what another thread, or a child that it starts, would find
            seen.append((dict(os.environ), sys.modules["__main__"].__spec__))
    assert all(state == (before[0], main) for state in seen)
    assert len(seen) > 10
    with loading.result() as tts:
        assert (dict(os.environ), torch.get_num_threads(), torch.get_rng_state().tolist()) == before
        check_expected_tokens(tts, stages)
        for name in CASES:
            check_case(tts, tmp_path, name)
        core, stream = engine_core(tts), tts.stream(LONG)
        next(stream)
    assert not core.is_running()
    with pytest.raises(EngineError, match="closed"):
        list(stream)


@pytest.fixture(scope="module")
def served(endless_model):
    with CosyVoice2(endless_model, use_vllm=True, device="cpu", vllm_options={"max_num_seqs": 4}) as tts:
        yield tts


def test_a_seed_gives_the_pytorch_engines_tokens_in_any_batch(served, endless):
    texts = ["One.", ["Streamed te", "xt too."], "Three is longer.", "4", ["Five"], "Six."]
    jobs = [(text, LmPrompt((), b"Lead", [5] * 20) if seed % 2 else NO_PROMPT, seed) for seed, text in enumerate(texts)]
    ours, theirs = (generate_all(tts, jobs) for tts in (served, endless))
    assert [(one.tokens, one.finish_reason) for one in ours] == [(one.tokens, "length") for one in theirs]


@pytest.fixture
def outputs(served, monkeypatch):
    """All that vLLM sends, wanted or not."""
    receive, received = frontend.receive, []

    async def recording(reader):
        received.append(await receive(reader))
        return received[-1]

    monkeypatch.setattr(frontend, "receive", recording)
    generate(served, "A")  # which ends the wait that began before
    received.clear()
    return received


def test_resubmitted_prompts_come_from_the_prefix_cache(served, outputs):
    generate(served, ["A fresh text of several groups."])
    assert (outputs[0].cached_tokens, max(output.cached_tokens for output in outputs)) == (0, 96)


def test_leaving_a_stream_aborts_the_lm_request(served, outputs):
    stream = served.stream(LONG)
    next(stream)
    stream.close()
    generate(served, "Hi.")
    left = outputs[0].request_id
    outputs.clear()
    generate(served, "Hi.")
    assert outputs
    assert left not in {output.request_id for output in outputs}


@pytest.mark.parametrize(
    "prompt", [LmPrompt([10**6]), LmPrompt(speech=[-1]), LmPrompt([1] * 9000)], ids=["large", "negative", "long"]
)
def test_no_input_kills_the_engine(served, prompt):
    core = engine_core(served)
    with pytest.raises(EngineError, match="was given"):
        generate(served, "Hi.", prompt)
    assert len(generate(served, "Hi.").tokens) == 60
    assert engine_core(served) == core


def test_beside_64_long_texts_a_stream_waits_for_no_slot_and_for_no_other_prompt(served, outputs):
    """vLLM runs freely, so to count its steps meanwhile would be to time the host."""
    lm, running = served._engine.parts.lm, 3
    others = [
        served._engine.open(served._request(LONG, None, SpeechOptions(seed=0), streaming=False), is_admitted=True)
        for _ in range(64)
    ]
    try:
        wait_until(lambda: len({output.request_id for output in outputs}) >= running and lm.waiting == 64 - running)
        with closing(served.stream("Go on now.")) as chunks:
            next(chunks)
    finally:
        for other in others:
            other.abort()
    counts = Counter()
    for output in outputs:
        assert not output.is_last
        counts[output.request_id] += len(output.tokens)
        if len(counts) > running and counts[max(counts)] >= 28:  # the stream has a chunk's tokens
            break
    assert len(counts) == running + 1


def test_streams_have_priority_in_vllm_too(served, monkeypatch):
    send, sent = frontend.send, []
    monkeypatch.setattr(frontend, "send", lambda writer, message: sent.append(message) or send(writer, message))
    served.speak("A")
    list(served.stream("A"))
    one_shot, *_, stream = (message.priority for message in sent if isinstance(message, frontend.Generate))
    assert stream < one_shot
    assert served._engine.parts.lm._settings.arguments("0.32.0")["scheduling_policy"] == "priority"


def test_on_a_cpu_it_decodes_nothing_while_the_flow_works_and_that_is_no_stall(served, outputs, monkeypatch):
    counts, lm = [], served._engine.parts.lm

    def slow_batch(size):
        if not counts:
            wait_until(lambda: lm._process._running_since == math.inf)
            for _ in range(2):  # by the first count, the step that was under way has ended
                time.sleep(2)
                counts.append(len(outputs))

    with closing(served.stream("A")) as chunks:
        next(chunks)  # which prepares the voice
    monkeypatch.setattr(lm, "_stall_seconds", 3)
    before_each_batch(served, monkeypatch, slow_batch)
    with closing(served.stream(LONG)) as chunks:
        assert len(list(islice(chunks, 4))) == 4
    assert counts[0] == counts[1] < len(outputs)


def test_a_killed_engine_fails_its_requests_and_comes_back(served):
    expected = joined(served.stream("Hi.", seed=1))
    streams = [served.stream(LONG) for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        readers = [threads.submit(list, stream) for stream in streams]
        wait_until(lambda: len(served._engine.parts.lm._process._requests) == 2)
        engine_core(served).send_signal(signal.SIGKILL)
    for reader in readers:
        with pytest.raises(EngineError, match="SIGKILL"):
            reader.result()
    assert (served.status().alive, served.status().ready) == (True, False)
    assert np.array_equal(joined(served.stream("Hi.", seed=1)), expected)
    assert served.status().ready


def test_a_frozen_engine_times_out_and_starts_that_fail_are_given_up_on(served, monkeypatch, tmp_path):
    """This one comes last, as it leaves the engine down."""
    monkeypatch.setattr(sys, "executable", str(tmp_path / "removed"))
    monkeypatch.setattr(served._engine.parts.lm, "_stall_seconds", 1)
    core = engine_core(served)
    core.suspend()
    with pytest.raises(EngineError, match="nothing for 1 s"):
        generate(served, "Hi.")
    with pytest.raises(EngineError, match=r"stays down after 3 restarts.*No such file"):
        generate(served, "Hi.")
    assert not (served.status().alive or served.status().ready or core.is_running())
