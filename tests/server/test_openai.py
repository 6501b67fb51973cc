"""OpenAI's speech API, through its official client wherever that can send the request."""

import base64
import io
import json
import wave

import numpy as np
import openai
import pytest
import soundfile

from tests.server.support import (
    DATA_URL,
    RECORDING,
    SPEECH,
    TRANSCRIPT,
    VOICES,
    assert_same_speech,
    decoded,
    error_of,
    serving,
    streamed,
)

OPENAI_VOICES = "alloy ash ballad coral echo fable onyx nova sage shimmer verse marin cedar"


def create(server, **fields):
    fields = {"model": "tts-1", "voice": "alloy", "input": "Hi.", "extra_body": {"seed": 1}, **fields}
    return server.openai().audio.speech.create(**fields)


def test_pcm_is_the_librarys_speech_in_a_chunked_body(server, tts):
    reply = create(server, response_format="pcm")
    assert reply.response.headers["transfer-encoding"] == "chunked"
    assert_same_speech(reply.content, streamed(tts))


@pytest.mark.parametrize(
    ("asked", "media_type", "codec"),
    [
        (openai.omit, "audio/mpeg", "mp3"),
        ("opus", "audio/ogg", "opus"),
        ("aac", "audio/aac", "aac"),
        ("flac", "audio/flac", "flac"),
        ("wav", "audio/wav", "pcm_s16le"),
    ],
)
def test_formats(server, tts, asked, media_type, codec):
    reply = create(server, response_format=asked)
    samples, rate, found = decoded(reply.content)
    assert (reply.response.headers["content-type"], found) == (media_type, codec)
    assert 0 <= len(samples) / rate - len(streamed(tts)) / 24000 < 0.12


def test_a_wav_or_a_flac_states_its_true_length(server, tts):
    wav, flac = (io.BytesIO(create(server, response_format=format).content) for format in ("wav", "flac"))
    with wave.open(wav) as file:
        assert file.getnframes() == len(soundfile.read(flac)[0]) == len(streamed(tts))


@pytest.mark.parametrize("format", ["mp3", "opus", "aac", "flac", "wav", "pcm"])
def test_audio_leaves_while_the_rest_is_being_made(server, tts, format):
    with server.speaking(response_format=format, stream=format in ("wav", "flac") or None) as reply:
        pieces, size = reply.iter_raw(), 0
        while size < 1000:  # more than any header
            size += len(next(pieces))
        assert tts.status().open_requests == 1


def test_options_reach_the_engine(server, tts):
    extra = {"seed": 7, "language": "Chinese", "unknown_to_us": [1], "sample_rate": None}
    reply = create(server, input="7", response_format="pcm", instructions="Slowly", speed=2, extra_body=extra)
    assert_same_speech(reply.content, streamed(tts, "7", instruction="Slowly", speed=2, seed=7, language="zh"))


def test_telephone_audio(server, tts):
    assert len(server.speak(response_format="mulaw", sample_rate=8000).content) == len(streamed(tts)) // 3


def test_events_carry_the_audio_and_then_the_usage(server, tts):
    reply = create(server, stream_format="sse", response_format="pcm")
    assert reply.response.headers["content-type"].startswith("text/event-stream")
    blocks = reply.text.removesuffix("\n\n").split("\n\n")
    assert all(block.startswith("data: ") for block in blocks)
    *deltas, done = (json.loads(block[6:]) for block in blocks)
    assert len(deltas) > 1 and {delta["type"] for delta in deltas} == {"speech.audio.delta"}
    expected = streamed(tts)
    assert_same_speech(b"".join(base64.b64decode(delta["audio"]) for delta in deltas), expected)
    read, written = len(tts._tokenizer.encode("Hi.")), len(expected) // 960
    usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    assert [(one["source_text"], one["start"]) for one in done.pop("segments")] == [("Hi.", 0)]
    assert done == {"type": "speech.audio.done", "usage": usage}


@pytest.mark.parametrize("transcript", [TRANSCRIPT, None])
def test_a_recording_in_the_request(server, tts, transcript):
    reply = server.speak(ref_audio=DATA_URL, ref_text=transcript)
    assert_same_speech(reply.content, streamed(tts, voice=tts.clone(RECORDING, transcript)))


def test_text_with_nothing_to_say_gives_silence(server):
    assert (reply := server.speak(" ... ")).status_code == 200 and reply.content == b""
    assert np.abs(decoded(server.speak("🙂", response_format="mp3").content)[0]).max() < 1e-3


@pytest.mark.parametrize(
    ("param", "value"),
    [
        ("input", ""),
        ("input", None),
        ("input", ["Hi."]),
        ("voice", "nobody"),
        ("voice", "../../etc/passwd"),
        ("voice", {"name": "alloy"}),
        ("speed", 4.1),
        ("speed", "nan"),
        ("seed", 1 << 64),
        ("language", "not a language"),
        ("response_format", "ogg"),
        ("stream_format", "json"),
        ("sample_rate", 7),
        ("ref_text", "Without a recording."),
        ("ref_audio", "data:audio/wav;base64,AAAA"),
        ("ref_audio", "data:audio/wav;base64,é"),
    ],
)
def test_a_bad_field_is_named(server, param, value):
    with pytest.raises(openai.BadRequestError) as caught:
        create(server, extra_body={param: value})
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 100_000, rb'{"input": "a\ud800"}', rb'{"input": "a", "voice": "\ud800"}'],
    ids=range(7),
)
def test_a_bad_body(server, body):
    error_of(server.post(SPEECH, content=body, headers={"Content-Type": "application/json"}), 400)


def test_unknown_routes_and_methods_get_the_error_body(server):
    error_of(server.get("/v1/chat"), 404)
    error_of(reply := server.get(SPEECH), 405)
    assert reply.headers["allow"] == "POST"


def test_listings(server):
    models = [model.id for model in server.openai().models.list()]
    assert "tts-1" in models
    assert [model["id"] for model in server.get("/v1/audio/models").json()["models"]] == models
    assert server.get(VOICES).json() == {"voices": [{"id": "preset", "name": "preset", "built_in": True}]}
    assert server.get("/v1").status_code == server.get("/v1/").status_code == 200


def test_a_voice_is_uploaded_used_and_deleted(server, tts):
    voices, name = server.openai().audio.voices, "Zoë & 小明"
    made = voices.create(name=name, audio_sample=RECORDING, consent="any", extra_body={"ref_text": TRANSCRIPT})
    assert (made.object, made.id, made.name) == ("audio.voice", name, name)
    assert {"id": name, "name": name, "built_in": False} in server.get(VOICES).json()["voices"]
    reply = create(server, voice={"id": made.id}, response_format="pcm")
    assert_same_speech(reply.content, streamed(tts, voice=tts.clone(RECORDING, TRANSCRIPT)))
    error_of(server.upload(name), 409)
    assert voices.delete(name).deleted
    error_of(server.speak(voice=name), 400)
    with pytest.raises(openai.NotFoundError):
        voices.delete(name)


def test_bad_uploads_and_deletions_change_nothing(server, tts):
    for name in ("../outside", "a\r\nSet-Cookie: b", "x" * 300):
        assert error_of(server.upload(name), 400)["param"] == "name"
    assert error_of(server.upload("noise", b"not audio"), 400)["param"] == "audio_sample"
    assert error_of(server.post(VOICES, data={"name": "none"}), 400)["param"] == "audio_sample"
    error_of(server.delete(f"{VOICES}/preset"), 400)
    assert tts.voices.list() == ["preset"]


def test_a_refusal_has_a_code_for_its_cause(server):
    def wav(samples):
        soundfile.write(file := io.BytesIO(), samples, 8000, format="WAV")
        return file.getvalue()

    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 40 * 8000)
    for reply, param, code in [
        (server.upload("me", b"text"), "audio_sample", "audio_unreadable"),
        (server.upload("me", wav(np.zeros(8000))), "audio_sample", "audio_silent"),
        (server.upload("me", wav(noise[:800])), "audio_sample", "audio_too_short"),
        (server.upload("me", wav(noise)), "audio_sample", "audio_too_long"),
        (server.upload("a/b"), "name", "voice_name_invalid"),
        (server.speak(voice="nobody"), "voice", "voice_not_found"),
    ]:
        assert (error_of(reply, 400)["param"], error_of(reply, 400)["code"]) == (param, code)


def test_openais_names_are_the_default_voice_unless_mapped_or_taken(tts):
    mine = tts.clone(RECORDING)
    tts.voices.add("mine", mine)
    tts.voices.add("ash", mine)
    speech = {True: streamed(tts, "A", mine), False: streamed(tts, "A")}
    with serving(tts, aliases={"nova": "mine"}) as server:
        for name in ("nova", "ash", "cedar"):
            assert_same_speech(server.speak("A", voice=name).content, speech[name != "cedar"])
        for name in OPENAI_VOICES.split():
            assert server.speak("...", voice=name).status_code == 200
        assert {"id": "nova", "name": "nova", "built_in": True} in server.get(VOICES).json()["voices"]


def test_each_listed_model_can_be_retrieved(server):
    with server.openai() as client:
        assert [client.models.retrieve(model.id) for model in client.models.list()] == client.models.list().data
        with pytest.raises(openai.NotFoundError, match="No model has"):
            client.models.retrieve("whisper-1")


def test_an_instruction_at_the_head_of_the_text_is_obeyed_and_not_spoken(server, tts):
    assert_same_speech(server.speak("Slowly<|endofprompt|>Hi.").content, streamed(tts, instruction="Slowly"))
