"""`cosyvoice serve --model demo`, real clients, and Whisper as the listener."""

import pytest

from cosyvoice.listener.scoring import Judge, error_rate_by_digit, score
from tests.server.support import Client, audio_of, decoded, samples_of, serve_command

pytestmark = pytest.mark.slow

TEXT = "Thank you for your call. Your train leaves from platform seven in twelve minutes."
MOST_ERRORS = 0.15  # two of its words


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with serve_command(tmp_path_factory.mktemp("demo") / "log", "--model", "demo") as (_, url), Client(url) as client:
        yield client


@pytest.fixture(scope="module")
def assert_understood():
    listener = Judge("openai/whisper-base", "en")

    def check(samples, rate):
        heard = listener.transcribe(samples.astype("float32"), rate)
        print(errors := error_rate_by_digit([score(TEXT, heard)]), heard)
        assert errors <= MOST_ERRORS

    return check


@pytest.mark.parametrize("format", ["mp3", "opus", "aac", "flac", "wav", "pcm"])
def test_openais_client(demo, assert_understood, format):
    speech = demo.openai().audio.speech.with_streaming_response
    with speech.create(
        model="tts-1", voice="alloy", input=TEXT, response_format=format, extra_body={"seed": 1}
    ) as reply:
        audio = b"".join(reply.iter_bytes())
    assert_understood(*((samples_of(audio), 24000) if format == "pcm" else decoded(audio)[:2]))


def test_a_websocket_fed_word_by_word_after_a_cancel(demo, assert_understood):
    with demo.session() as session:
        session.send("session.config", seed=1, sample_rate=16000)
        session.say("Sorry, the flight is delayed. " * 20)
        session.until("audio")
        session.send("input.cancel")
        session.until("input.cancelled")
        for word in TEXT.split():
            session.send("input.text", text=word + " ")
        session.send("input.done")
        assert_understood(samples_of(audio_of(session.until("session.done"))), 16000)
