"""Both frameworks, each with a model in process and with a server. tests/test_agents.py runs this."""

import asyncio
import os
import runpy
import socket
import time
from contextlib import asynccontextmanager
from functools import wraps
from pathlib import Path

import numpy as np
import pytest
import soundfile
from livekit.agents import Agent, AgentSession, APIConnectionError, APIConnectOptions, APIError
from livekit.agents.types import USERDATA_TIMED_TRANSCRIPT
from livekit.agents.voice.io import AudioOutput
from livekit.agents.voice.transcription import TranscriptSynchronizer
from livekit.plugins import openai
from pipecat.frames import frames as pipecat
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMAssistantAggregator
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.settings import TTSSettings
from pipecat.services.tts_service import TextAggregationMode
from pipecat.transcriptions.language import Language
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner

from cosyvoice import BusyError, CosyVoice2, EngineError, InputError
from cosyvoice.audio.encode import StreamEncoder
from cosyvoice.integrations import pipecat as plugin_module
from cosyvoice.integrations.livekit import TTS
from cosyvoice.integrations.pipecat import CosyVoiceTTSService
from cosyvoice.text import markup
from examples.livekit_session import Recorder
from tests.server.conftest import break_engine, engine, held_workers, server, tts  # noqa: F401
from tests.server.support import PATIENCE, RECORDING, assert_same_speech, samples_of, serving, streamed
from tools import agent_latency

# ruff: noqa: F811
EXAMPLES = Path(__file__).parents[2] / "examples"
LONG_SENTENCE = "the next train leaves from platform nine, " * 40 + "at last."
ONCE = APIConnectOptions(max_retry=0)


def in_a_loop(test):
    return wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.fixture(params=["model", "server"])
def source(request, tts, server):
    return tts if request.param == "model" else server.url


def at_rate(samples, rate):
    encoder = StreamEncoder("pcm", 24000, rate)
    return samples_of(encoder.encode(samples) + encoder.finish())


class Call(FrameProcessor):
    """The end of a Pipecat pipeline, and what has reached either of its ends."""

    def __init__(self):
        super().__init__()
        self.frames, self.errors = [], []

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        self.frames.append(frame)
        await self.push_frame(frame, direction)

    def seen(self, kind):
        return [frame for frame in self.frames if isinstance(frame, kind)]

    @property
    def audio(self):
        return b"".join(frame.audio for frame in self.seen(pipecat.TTSAudioRawFrame))

    async def say(self, text):
        self.frames.clear()
        await self.send(pipecat.TTSSpeakFrame(text))
        await until(lambda: self.seen(pipecat.TTSStoppedFrame))
        return self.audio


@asynccontextmanager
async def pipeline(source, rate=24000, behind=(), **options):
    call, runner = Call(), WorkerRunner(handle_sigint=False)
    service = CosyVoiceTTSService(source, seed=1, **options)
    worker = PipelineWorker(Pipeline([service, *behind, call]), params=PipelineParams(audio_out_sample_rate=rate))
    worker.add_event_handler("on_pipeline_error", lambda _, frame: call.errors.append(frame.exception))
    call.send = worker.queue_frame
    await runner.add_workers(worker)
    running = asyncio.create_task(runner.run())
    try:
        await until(lambda: call.seen(pipecat.StartFrame))
        yield call
    finally:
        await worker.cancel()
        await running


async def audio_of(stream):
    async with stream:
        return b"".join([event.frame.data.tobytes() async for event in stream])


def streaming(plugin, *pieces, **options):
    stream = plugin.stream(**options)
    for piece in pieces:
        stream.push_text(piece)
    stream.end_input()
    return stream


def assert_heard(pcm, expected):
    """LiveKit may end a segment with 10 ms of silence."""
    assert_same_speech(pcm[: 2 * len(expected)], expected)
    assert not any(pcm[2 * len(expected) :])


@pytest.mark.parametrize("rate", [8000, 44100])
@in_a_loop
async def test_pipecat_speaks_in_any_voice_at_the_pipelines_rate(source, tts, rate):
    tts.voices.add("anna", tts.clone(RECORDING))
    async with pipeline(source, rate, voice="anna", instruction="Slowly", speed=1.5) as call:
        expected = streamed(tts, voice="anna", instruction="Slowly", speed=1.5)
        assert_same_speech(await call.say("Hi."), at_rate(expected, rate))
        assert {frame.sample_rate for frame in call.seen(pipecat.TTSAudioRawFrame)} == {rate}
        await call.send(pipecat.TTSUpdateSettingsFrame(delta=TTSSettings(voice="default", language=Language.ZH_CN)))
        expected = streamed(tts, "7", instruction="Slowly", speed=1.5, language="zh")
        assert_same_speech(await call.say("7"), at_rate(expected, rate))
    assert not call.errors


@in_a_loop
async def test_pipecat_hears_audio_early_and_an_interruption_stops_the_work(source, tts):
    async with pipeline(source) as call:
        await call.send(pipecat.TTSSpeakFrame(LONG_SENTENCE))
        await until(lambda: call.audio)
        assert tts.status().open_requests == 1
        await call.send(pipecat.InterruptionFrame())
        await until(lambda: call.seen(pipecat.InterruptionFrame) and not tts.status().open_requests)
        assert len(call.audio) < 2 * 24000 * 60  # of many minutes
        assert_same_speech(await call.say("Hi."), streamed(tts))
    assert not call.errors


@in_a_loop
async def test_pipecat_waits_for_a_slow_model(source, tts, held_workers):
    async with pipeline(source, stop_frame_timeout_s=2) as call:
        asyncio.get_running_loop().call_later(3, held_workers.set)
        assert_same_speech(await call.say("Hi."), streamed(tts))


@in_a_loop
async def test_pipecat_reports_a_failed_stream_and_a_wrong_voice(source, break_engine):
    break_engine(1)
    async with pipeline(source) as call:
        await call.send(pipecat.TTSSpeakFrame(LONG_SENTENCE))
        await until(lambda: call.errors)
        assert isinstance(call.errors[0], EngineError)
        await until(lambda: call.audio)
    async with pipeline(source, voice="nobody") as call:
        await call.send(pipecat.TTSSpeakFrame("Hi."))
        await until(lambda: call.errors)
    assert isinstance(call.errors[0], InputError) and "nobody" in str(call.errors[0]) and not call.audio


async def reply(call, *pieces):
    call.frames.clear()
    for frame in (pipecat.LLMFullResponseStartFrame(), *map(pipecat.LLMTextFrame, pieces)):
        await call.send(frame)
    await call.send(pipecat.LLMFullResponseEndFrame())
    await until(lambda: call.seen(pipecat.LLMFullResponseEndFrame))
    return call.audio


@in_a_loop
async def test_pipecat_goes_on_after_replies_with_nothing_to_say(source, tts):
    async with pipeline(source, stop_frame_timeout_s=PATIENCE * 2) as call:
        for nothing in ("👍", "😀", "..."):
            assert not any(await reply(call, nothing))
        assert_same_speech(await reply(call, "Hi."), streamed(tts))
    assert not call.errors


@in_a_loop
async def test_pipecat_goes_on_after_failures(tts):
    async with pipeline(tts, voice="nobody", stop_frame_timeout_s=0.1) as call:
        for _ in range(3):
            await reply(call, "Hi.")
        await call.send(pipecat.TTSUpdateSettingsFrame(delta=TTSSettings(voice="default")))
        assert_same_speech(await reply(call, "Hi."), streamed(tts))


@in_a_loop
async def test_pipecat_speaks_no_reasoning_even_if_it_pauses(source, tts):
    async with pipeline(source, max_buffer_delay_ms=20, pronunciations={"Zed": "Hi"}, volume=0.5) as call:
        await call.send(pipecat.LLMFullResponseStartFrame())
        for piece in ("<thi", "nk>One. Two.", " Three. </think>Zed."):
            await call.send(pipecat.LLMTextFrame(piece))
            await asyncio.sleep(0.1)
        await call.send(pipecat.LLMFullResponseEndFrame())
        await until(lambda: call.seen(pipecat.LLMFullResponseEndFrame))
        assert_same_speech(call.audio, streamed(tts) / 2)


def test_pipecat_keeps_whole_all_that_the_frontend_hides():
    assert set(plugin_module._UNSPOKEN) == markup._UNSPOKEN


@in_a_loop
async def test_pipecat_does_not_cut_a_number_at_a_short_pause(tts):
    async with pipeline(tts) as call:
        await call.send(pipecat.LLMTextFrame("3."))
        await asyncio.sleep(0.3)
        await reply(call, "1")
    assert [frame.text for frame in call.seen(pipecat.TTSTextFrame)] == ["3.1"]


@pytest.mark.parametrize("route", [agent_latency.pipecat, agent_latency.livekit])
@in_a_loop
async def test_the_first_sentence_is_heard_during_a_tool_call(source, route):
    class Reply(agent_latency.Reply):
        async def tokens(self):
            for token in ("H", "i", "."):
                yield token
            await until(lambda: self._heard_at)

    await route(source, spoken := Reply())
    assert spoken.seconds > 0


@in_a_loop
async def test_livekit_sends_a_long_reply_no_faster_than_the_server_takes_it(server, tts):
    pieces = ["A! ", "B! ", "C! ", *[" " * 90] * 70, "D!"]
    plugin = TTS(server.url, seed=1, max_buffer_delay_ms=1e6)
    assert_heard(await audio_of(streaming(plugin, *pieces, conn_options=ONCE)), streamed(tts, pieces))


@in_a_loop
async def test_livekit_speaks_in_any_voice_at_any_rate(source, tts):
    tts.voices.add("anna", tts.clone(RECORDING))
    plugin = TTS(source, voice="anna", instruction="Slowly", seed=1, sample_rate=16000)
    expected = at_rate(streamed(tts, voice="anna", instruction="Slowly"), 16000)
    assert_heard(await audio_of(plugin.synthesize("Hi.")), expected)
    assert_heard(await audio_of(streaming(plugin, "H", "i.")), expected)
    plugin.update_options(voice=None, instruction=None)
    assert_heard(await audio_of(streaming(plugin, "Hi.")), at_rate(streamed(tts), 16000))
    assert not any(await audio_of(streaming(plugin, "🙂", conn_options=ONCE)))


@in_a_loop
async def test_a_livekit_session_speaks_before_the_text_ends_and_is_interrupted(source, tts):
    async def endless_reply():
        yield "This comes first. And then this, and more of it. And "
        await asyncio.Event().wait()

    async with AgentSession(tts=TTS(source), vad=None, turn_handling={"turn_detection": "manual"}) as session:
        session.output.audio = recorder = Recorder()
        await session.start(Agent(instructions=""))
        speech = session.say(endless_reply())
        await until(lambda: recorder.frames)
        assert tts.status().open_requests == 1
        await speech.interrupt()
        await until(lambda: not tts.status().open_requests)


@pytest.mark.parametrize("start", [TTS.synthesize, streaming])
@in_a_loop
async def test_livekit_raises_for_a_failed_stream_and_a_wrong_voice_and_repeats_neither(source, break_engine, start):
    break_engine(1)
    for voice, cause in [(None, EngineError), ("nobody", InputError)]:
        plugin, reports = TTS(source, voice=voice), []
        plugin.on("error", reports.append)
        with pytest.raises(APIError) as raised:
            await audio_of(start(plugin, LONG_SENTENCE))
        assert isinstance(raised.value.__cause__, cause)
        assert [report.recoverable for report in reports] == [False]


@in_a_loop
async def test_livekit_tries_again_when_the_queue_was_full(source, tts):
    others = [tts.stream(LONG_SENTENCE) for _ in range(4)]
    for other in others:
        next(other)
    plugin, causes = TTS(source, seed=1), []

    @plugin.on("error")
    def make_room(report):
        causes.append(type(report.error.__cause__))
        for other in others:
            other.close()

    assert_heard(await audio_of(streaming(plugin, "H", "i.")), streamed(tts))
    assert set(causes) == {BusyError}


@in_a_loop
async def test_keys_forms_of_the_url_and_a_server_that_is_not_there(tts):
    with serving(tts, api_key="sesame") as server:
        for url in (f"{server.url}/v1/", server.url.replace("http", "ws") + "/v1/audio/speech/stream"):
            assert_heard(await audio_of(TTS(url, api_key="sesame", seed=1).synthesize("Hi.")), streamed(tts))
        with pytest.raises(APIError, match="API key"):
            await audio_of(TTS(server.url, api_key="wrong").synthesize("Hi."))
    with pytest.raises(APIError, match="cannot be reached"):
        await audio_of(TTS(server.url).synthesize("Hi.", conn_options=ONCE))
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(APIError, match="cannot be reached"):
        plugin = TTS(f"http://127.0.0.1:{silent.getsockname()[1]}")
        await audio_of(plugin.synthesize("Hi.", conn_options=APIConnectOptions(max_retry=0, timeout=0.2)))


@in_a_loop
async def test_livekits_openai_plugin_sees_a_failed_stream_too(server, break_engine, caplog):
    async with openai.TTS(base_url=f"{server.url}/v1", api_key="none", response_format="pcm") as plugin:
        assert await audio_of(plugin.synthesize("Hi.", conn_options=APIConnectOptions(max_retry=0, timeout=PATIENCE)))
        assert "no request_id" not in caplog.text
        break_engine(1)
        with pytest.raises(APIConnectionError):
            await audio_of(plugin.synthesize("Hello there.", conn_options=APIConnectOptions(0, timeout=PATIENCE)))


@in_a_loop
async def test_interleaved_speech_starts_within_a_sentence(source):
    async with TTS(source, interleave=True, max_buffer_delay_ms=1e6).stream() as stream:
        stream.push_text("The next train leaves from ")
        assert (await asyncio.wait_for(anext(stream), PATIENCE)).frame.duration


@pytest.fixture(scope="module", params=["model", "server"])
def timed_source(request):
    with CosyVoice2("demo", whisper=os.environ["COSYVOICE_TEST_WHISPER"]) as demo, serving(demo) as server:
        yield demo if request.param == "model" else server.url


@in_a_loop
async def test_pipecat_gets_each_word_at_its_time(timed_source):
    async with pipeline(timed_source, timestamps=True) as call:
        await call.send(pipecat.LLMFullResponseStartFrame())
        for piece in ("Room 9 is open. ", "It costs $12."):
            await call.send(pipecat.LLMTextFrame(piece))
        await call.send(pipecat.LLMFullResponseEndFrame())
        await until(lambda: call.seen(pipecat.LLMFullResponseEndFrame))
    words = call.seen(pipecat.TTSTextFrame)
    assert " ".join(word.text for word in words) == "Room 9 is open. It costs $12."
    seconds = [(word.pts - words[0].pts) / 1e9 for word in words]
    assert seconds == sorted(seconds) and 0.5 < len(call.audio) / 2 / 24000 - seconds[-1] < 1.6


@in_a_loop
async def test_livekit_gets_each_word_at_its_time(timed_source):
    plugin = TTS(timed_source, timestamps=True, seed=1)
    assert plugin.capabilities.aligned_transcript
    for start in (TTS.synthesize, streaming):
        async with start(plugin, "Room 9 is open. It costs $12.") as stream:
            frames = [event.frame async for event in stream]
        words = [word for frame in frames for word in frame.userdata.get(USERDATA_TIMED_TRANSCRIPT, ())]
        assert "".join(words) == "Room 9 is open. It costs $12. "
        assert 0 < sum(frame.duration for frame in frames) - words[-1].end_time < 0.5


class Loudspeaker(BaseOutputTransport):
    played = 0.0

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def write_audio_frame(self, frame):
        await asyncio.sleep(seconds := frame.num_frames / frame.sample_rate)
        self.played += seconds
        return True


@in_a_loop
async def test_after_an_interruption_pipecats_context_holds_what_was_heard(timed_source):
    speaker, context = Loudspeaker(TransportParams(audio_out_enabled=True)), LLMContext()
    async with pipeline(timed_source, behind=[speaker, LLMAssistantAggregator(context)], timestamps=True) as call:
        await call.send(pipecat.LLMFullResponseStartFrame())
        await call.send(pipecat.LLMTextFrame('Your order is ready. Room nine <break time="10s"/> is open.'))
        await call.send(pipecat.LLMFullResponseEndFrame())
        await until(lambda: speaker.played > 5)
        await call.send(pipecat.InterruptionFrame())
        await until(lambda: context.messages)
    assert [message["content"] for message in context.messages] == ["Your order is ready. Room nine"]


class Player(Recorder):
    """Starts once it has all the audio, and plays until it is interrupted."""

    began = played = None

    def flush(self):
        AudioOutput.flush(self)
        self.began = self.began or time.time()
        self.on_playback_started(created_at=self.began)

    def clear_buffer(self):
        self.played = time.time() - self.began
        self.on_playback_finished(playback_position=self.played, interrupted=True)


@in_a_loop
async def test_after_an_interruption_livekits_history_holds_about_what_was_heard(timed_source):
    both = TranscriptSynchronizer(next_in_chain_audio=(player := Player()), next_in_chain_text=None)
    options = {"vad": None, "turn_handling": {"turn_detection": "manual"}, "use_tts_aligned_transcript": True}
    text = "The next train leaves from platform nine in about twenty minutes. " * 3
    async with AgentSession(tts=TTS(timed_source, timestamps=True, seed=1, speed=0.7), **options) as session:
        session.output.audio, session.output.transcription = both.audio_output, both.text_output
        await session.start(Agent(instructions=""))
        speech = session.say(text)
        await until(lambda: player.began and time.time() - player.began > 4)
        await speech.interrupt()
        [kept] = [message.text_content for message in session.history.messages()]
    await both.aclose()
    words = [word for frame in player.frames for word in frame.userdata.get(USERDATA_TIMED_TRANSCRIPT, ())]
    heard = sum(word.start_time < player.played for word in words)
    assert text.startswith(kept) and 4 < heard < len(words) - 4 and abs(len(kept.split()) - heard) <= 2


def test_what_cannot_work_is_refused_at_once(tts):
    for make, cause in [
        (lambda: TTS("demo"), "AutoModel"),
        (lambda: TTS(Path("demo")), "a loaded model or a server's URL"),
        (lambda: TTS("http://127.0.0.1", voice=tts.voices.get("default")), "by name"),
        (lambda: TTS(tts).update_options(sample_rate=8000), "sample_rate cannot be changed"),
        (lambda: CosyVoiceTTSService(tts, text_aggregation_mode=TextAggregationMode.TOKEN), "SENTENCE"),
    ]:
        with pytest.raises(InputError, match=cause):
            make()


@pytest.mark.parametrize(("name", "rate"), [("pipecat_pipeline", 8000), ("livekit_session", 24000)])
def test_the_examples(name, rate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [name, "demo"])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    samples, written_rate = soundfile.read(*tmp_path.glob("*.wav"))
    assert written_rate == rate and 2 < len(samples) / rate < 10 and np.abs(samples).max() > 0.05
