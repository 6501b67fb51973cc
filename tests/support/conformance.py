"""Calls through the public API whose audio FunAudioLLM/CosyVoice has computed on the seeded weights."""

import numpy as np
import soundfile
import torch

from tests.conftest import DATA
from tests.support.signals import snr, voice_like
from tests.support.speech import PROMPT_TEXT, joined

CASES = [name for name in np.load(DATA / "audio-small.npz") if name not in ("text", "salt")]


def calls(tts, scratch, text):
    prompt, source, edge = (str(scratch / f"{name}.wav") for name in ("prompt", "source", "edge"))
    # 51 tokens: the second chunk ends inside the prompt, but its look-ahead does not.
    soundfile.write(edge, voice_like(2.04, 24000, 120), 24000, subtype="FLOAT")
    soundfile.write(prompt, voice_like(1.5, 22050, 140), 22050, subtype="FLOAT")
    soundfile.write(source, voice_like(4.3, 16000, 210), 16000, subtype="FLOAT")
    tensor_16k = torch.from_numpy(voice_like(2.0, 16000, 180))[None]
    raw = {"text_frontend": False}

    def saved(wav=prompt, words=text, **options):
        tts.add_zero_shot_spk(PROMPT_TEXT, wav, "saved")
        return tts.inference_zero_shot(words, "", "", zero_shot_spk_id="saved", **raw, **options)

    def reused():
        list(saved(edge, "Another.", stream=True))
        return saved(edge, stream=True)

    def pieces(whole):
        return (piece for piece in (whole[:3], whole[3:11], whole[11:]) if piece)

    return {
        "zero_shot": lambda: tts.inference_zero_shot(text, PROMPT_TEXT, prompt, **raw),
        "saved_speaker": saved,
        "cross_lingual": lambda: tts.inference_cross_lingual("[breath]" + text, prompt, **raw),
        "instruct": lambda: tts.inference_instruct2(text, "Softly.<|endofprompt|>", prompt, **raw),
        "sft": lambda: tts.inference_sft(text, "preset", **raw),
        "vc": lambda: tts.inference_vc(source, edge),
        "speed": lambda: tts.inference_zero_shot(text, PROMPT_TEXT, prompt, speed=1.25, **raw),
        "tensor_prompt": lambda: tts.inference_zero_shot(text, PROMPT_TEXT, prompt_speech_16k=tensor_16k, **raw),
        "instruct_no_marker": lambda: tts.inference_instruct2(text, "Softly.", prompt, **raw),
        "stream": lambda: tts.inference_zero_shot(text, PROMPT_TEXT, prompt, stream=True, **raw),
        "stream_saved_speaker": lambda: saved(stream=True),
        "stream_voice_reused": reused,
        "stream_sft": lambda: tts.inference_sft(text, "preset", stream=True, **raw),
        "stream_vc": lambda: tts.inference_vc(source, edge, stream=True),
        "streamed_text": lambda: tts.inference_zero_shot(pieces(text), PROMPT_TEXT, prompt, stream=True, **raw),
        "prompt_outlasts_text": lambda: tts.inference_zero_shot(pieces("Yes, do."), "Hi.", edge, **raw),
    }


def check_case(tts, scratch, name, size="small"):
    """The whole clip must match to 45 dB, and every 100 ms of it to 40, so that a click at a join fails."""
    stored = np.load(DATA / f"audio-{size}.npz")
    outputs = list(calls(tts, scratch, str(stored["text"]))[name]())
    audio, expected = joined(outputs), stored[name] / 32768
    assert len(outputs) > 1 or not name.startswith("stream")
    assert snr(audio, expected) >= 45
    worst = max(np.mean(window**2) for window in np.split(audio - expected, range(2400, len(audio), 2400)))
    assert 10 * np.log10(np.mean(expected**2) / worst) >= 40
