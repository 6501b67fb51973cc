"""Segments, pauses and durations, on the demo, which has real silences."""

import re

import numpy as np
import pytest

from cosyvoice import CosyVoice2, CosyVoice3, InputError
from cosyvoice.audio.silence import Gaps
from tests.support.speech import silences

RATE = 24000
LONG = "The next train leaves from platform nine in about twenty minutes. " * 8
COUNTING = 'Two. <break time="300ms"/> ' * 11 + "Two."


def joined(chunks):
    return np.concatenate([chunk.samples for chunk in chunks])


WAYS = {
    "whole": lambda tts, text, **options: tts.speak(text, **options).samples,
    "stream": lambda tts, text, **options: joined(tts.stream(text, **options)),
    "pieces": lambda tts, text, **options: joined(tts.stream(iter(text), **options)),
    "interleaved": lambda tts, text, **options: joined(tts.stream(iter(text), interleave=True, **options)),
}


def test_segments_tile_the_audio_but_for_its_pauses(demo):
    text = 'It is **$12**. <break time="1s"/> ' + LONG
    audio, chunks = demo.speak(text, seed=0), list(demo.stream(text, seed=0))
    first, second, *others = audio.segments
    assert (first.text, first.source_text, first.start) == ("It is twelve dollars.", "It is $12.", 0)
    assert not audio.samples[round(first.end * RATE) : round(second.start * RATE)].any()
    assert (others[0].start, others[-1].end) == (second.end, audio.duration)
    assert {(one.finish_reason, one.words, one.differences) for one in audio.segments} == {("stop", None, None)}
    assert [bool(chunk.segments) for chunk in chunks] == [bool(chunk.finish_reason and chunk.text) for chunk in chunks]
    assert [one.end for chunk in chunks for one in chunk.segments] == pytest.approx(
        [chunk.start + chunk.duration for chunk in chunks if chunk.segments]
    )


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("voice", "speed"), [("linda", 1), ("john", 0.7)])
def test_a_gap_is_as_long_as_asked(demo, way, voice, speed):
    text = 'Good morning. <break time="700ms"/> Room nine <break time="2s"/> is open. <break time="200ms"/> Now nine.'
    gaps = silences(WAYS[way](demo, text, voice=voice, speed=speed, seed=0), at_least=0.15)
    assert [end - start for start, end in gaps] == pytest.approx([0.7, 2, 0.2], abs=0.1)


def test_pauses_at_the_ends_and_in_a_row(demo):
    audio = demo.speak('<break time="1s"/>Nine.<break time="1s"/><break time="500ms"/>', seed=0)
    sounding = np.flatnonzero(np.abs(audio.samples) > 0.01) / RATE
    assert (sounding[0], audio.duration - sounding[-1]) == pytest.approx((1, 1.5), abs=0.1)
    assert demo.speak('<break time="1s"/>').duration == pytest.approx(1, abs=0.03)
    assert demo.frontend.text_normalize('<break time="1s"/>Nine.') == ["Nine."]


def test_very_quiet_speech_after_a_pause_is_not_lost():
    gaps, quiet = Gaps(RATE), np.full(RATE // 2, 1e-5, np.float32)
    gaps.pause(1)
    assert [len(gaps.speech(quiet)) for _ in range(4)] == [0, 0, len(quiet), len(quiet)]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("Your order is ready.", 3.217),
        ("Your order is ready.", 0.5),
        (LONG, 21),
        ('Room nine <break time="1s"/> is open.', 4),
    ],
    ids=["slower", "faster", "segments", "pause"],
)
def test_a_duration_is_met_from_one_pass_of_the_lm(demo, monkeypatch, text, seconds):
    lm, passes = demo._engine.parts.lm, []
    generate = lm.generate
    monkeypatch.setattr(lm, "generate", lambda request: (passes.append(request), generate(request))[1])
    audio = demo.speak(text, duration=seconds, seed=0)
    assert (audio.duration, len(passes)) == (pytest.approx(seconds, abs=1e-4), len(audio.segments))
    assert np.flatnonzero(np.abs(audio.samples) > 0.01)[-1] / RATE > 0.7 * seconds  # stretched, not padded
    if "break" in text:
        assert [end - start for start, end in silences(audio.samples, at_least=0.4)] == pytest.approx([1], abs=0.1)


@pytest.mark.parametrize("seconds", [5, 12])
def test_many_pauses_leave_no_remainder_to_pad_or_cut(demo, seconds):
    audio = demo.speak(COUNTING, duration=seconds, seed=0)
    lengths = [segment.end - segment.start for segment in audio.segments]
    assert audio.duration == pytest.approx(seconds, abs=1e-4)
    assert 0 < audio.duration - np.flatnonzero(np.abs(audio.samples) > 0.01)[-1] / RATE < np.median(lengths)


def test_the_shortest_duration_that_a_refusal_names_can_be_had_with_pauses_too(demo):
    with pytest.raises(InputError, match="cannot be fitted") as refusal:
        demo.speak(COUNTING, duration=3.5, seed=0)
    shortest = float(re.search(r"lasts from ([\d.]+)", str(refusal.value))[1])
    assert demo.speak(COUNTING, duration=shortest + 0.1, seed=0).duration == pytest.approx(shortest + 0.1, abs=1e-4)
    with pytest.raises(InputError, match="cannot be fitted"):
        demo.speak(COUNTING, duration=shortest - 0.1, seed=0)


def test_a_duration_that_speed_cannot_give_names_those_that_it_can(demo):
    natural = demo.speak("Your order is ready.", seed=0).duration
    for seconds in (natural / 4 - 0.05, natural * 4 + 0.05):
        with pytest.raises(InputError, match=f"from {natural / 4:.2f} to {natural * 4:.2f} s"):
            demo.speak("Your order is ready.", duration=seconds, seed=0)


@pytest.mark.parametrize(
    ("text", "seconds", "most_passes"),
    [
        ("Your order is ready. " * 190, 0.5, 0),
        ("Your order is ready. " * 190, 25, 8),
        ('Hi.<break time="2s"/>Bye.', 1, 0),
    ],
    ids=["far too short", "too short", "under its pauses"],
)
def test_too_short_a_duration_is_refused_before_the_work_with_a_true_bound(
    demo, monkeypatch, text, seconds, most_passes
):
    lm, passes = demo._engine.parts.lm, []
    generate = lm.generate
    monkeypatch.setattr(lm, "generate", lambda request: (passes.append(request), generate(request))[1])
    with pytest.raises(InputError, match="lasts more than") as refusal:
        demo.speak(text, duration=seconds, seed=0)
    assert len(passes) <= most_passes
    least = float(re.search(r"more than ([\d.]+)", str(refusal.value))[1])
    sentence = demo.speak("Your order is ready.", seed=0).duration
    assert seconds <= least <= (2 if "break" in text else 190 * sentence / 4)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("Hello.", {"duration": 1, "speed": 2}, "one of the two"),
        ("Hello.", {"duration": float("nan")}, "duration"),
        ("...", {"duration": 1}, "nothing to say"),
        ('Hello.<break time="2s"/>', {"duration": 1}, "cannot be fitted"),
        ("Hello.", {"paragraph_pause": 11}, "paragraph_pause"),
    ],
)
def test_what_cannot_be_timed_is_refused(demo, text, options, cause):
    with pytest.raises(InputError, match=cause):
        demo.speak(text, **options)


@pytest.mark.parametrize(("kind", "folder"), [(CosyVoice2, "small_model"), (CosyVoice3, "small3_model")])
def test_both_models_meet_a_duration(request, kind, folder):
    with kind(request.getfixturevalue(folder)) as tts:
        seconds = 0.6 * tts.speak("Hi.").duration + 0.5
        chunks = list(tts.stream('Hi.<break time="500ms"/>', duration=seconds))
    assert sum(chunk.duration for chunk in chunks) == pytest.approx(seconds, abs=1e-4)
