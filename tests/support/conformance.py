"""Calls through the public API whose audio FunAudioLLM/CosyVoice has computed on the seeded weights."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import soundfile
import torch

from tests.conftest import DATA
from tests.support.signals import snr, voice_like
from tests.support.speech import PROMPT_TEXT, joined

PREAMBLE = "You are a helpful assistant.<|endofprompt|>"
TEXTS = ("text", "capped_text", "early_text")
CASES, CASES3 = (
    [name for name in np.load(DATA / f"audio-{size}.npz") if name not in (*TEXTS, "salt")]
    for size in ("small", "small3")
)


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


def calls3(tts, scratch, text, capped_text, early_text):
    """`capped_text` runs into the longest length allowed; `early_text` would end before the shortest."""

    def clip(seconds, rate, pitch):
        path = str(scratch / f"{seconds}-{rate}-{pitch}.wav")
        soundfile.write(path, voice_like(seconds, rate, pitch), rate, subtype="FLOAT")
        return path

    prompt, source, edge = clip(1.5, 22050, 140), clip(3.1, 16000, 210), clip(2.04, 24000, 120)
    tensor_16k = torch.from_numpy(voice_like(2.0, 16000, 180))[None]
    transcript, softly = PREAMBLE + PROMPT_TEXT, "You are a helpful assistant. Softly.<|endofprompt|>"
    tagged = "[j][ǐ]予 [HH][AH0][L][OW1] [mn]<|endofsystem|>[AA][ZH][a][iàng][vè][ǜ]"
    raw = {"text_frontend": False}

    def zero_shot(words=text, said=transcript, wav=prompt, **options):
        return tts.inference_zero_shot(words, said, wav, **raw, **options)

    def saved(words=text, said=transcript, wav=prompt, name="saved", **options):
        tts.add_zero_shot_spk(said, wav, name)
        return zero_shot(words, "", "", zero_shot_spk_id=name, **options)

    def reused():
        list(saved("Other.", wav=edge, name="edge", stream=True))
        return zero_shot(text, "", "", zero_shot_spk_id="edge", stream=True)

    def convert(prompt_tokens, source_tokens, **options):
        return tts.inference_vc(clip(source_tokens / 25, 16000, 200), clip(prompt_tokens / 25, 24000, 130), **options)

    def pieces(whole):
        yield from (piece for piece in (whole[:3], whole[3:11], whole[11:]) if piece)

    return {
        # As the reference's own calls return them.
        "zero_shot": zero_shot,
        "saved_speaker": saved,
        "cross_lingual": lambda: tts.inference_cross_lingual(PREAMBLE + "[breath]" + text, prompt, **raw),
        "instruct": lambda: tts.inference_instruct2(text, softly, prompt, **raw),
        "sft": lambda: tts.inference_sft(PREAMBLE + text, "preset", **raw),
        "vc": lambda: tts.inference_vc(source, edge),
        "vc_tiny": lambda: convert(50, 3),
        "speed": lambda: zero_shot(speed=1.25),
        "own_preamble": lambda: zero_shot(said="Be brief.<|endofprompt|>" + PROMPT_TEXT),
        "pronunciation": lambda: zero_shot(tagged),
        "length_cap": lambda: zero_shot(capped_text),
        # As docs/cosyvoice3.md defines them: the reference refuses these calls, or differs.
        "tensor_prompt": lambda: tts.inference_zero_shot(text, transcript, prompt_speech_16k=tensor_16k, **raw),
        "zero_shot_no_marker": lambda: zero_shot(said=PROMPT_TEXT),
        "saved_no_marker": lambda: saved(said=PROMPT_TEXT),
        "cross_lingual_no_marker": lambda: tts.inference_cross_lingual("[breath]" + text, prompt, **raw),
        "instruct_no_marker": lambda: tts.inference_instruct2(text, "Softly.", prompt, **raw),
        "sft_no_marker": lambda: tts.inference_sft(text, "preset", **raw),
        "early_end": lambda: zero_shot(early_text),
        "stream": lambda: zero_shot(stream=True),
        "stream_saved_speaker": lambda: saved(stream=True),
        "stream_voice_reused": reused,
        "stream_cross_lingual": lambda: tts.inference_cross_lingual(
            PREAMBLE + "[breath]" + text, prompt, stream=True, **raw
        ),
        "stream_instruct": lambda: tts.inference_instruct2(text, softly, prompt, stream=True, **raw),
        "stream_sft": lambda: tts.inference_sft(PREAMBLE + text, "preset", stream=True, **raw),
        "stream_vc": lambda: tts.inference_vc(source, edge, stream=True),
        # The first chunk adds 2 frames, fewer than the vocoder looks ahead; the last is exactly the flow's look-ahead.
        "stream_prompt_49": lambda: convert(49, 54, stream=True),
        # The prompt and the utterance both end with a chunk.
        "stream_prompt_50": lambda: convert(50, 50, stream=True),
        # The prompt just holds its second chunk's look-ahead; the last chunk is one token.
        "stream_prompt_53": lambda: convert(53, 48, stream=True),
        "streamed_text": lambda: zero_shot(pieces(text), stream=True),
        "streamed_text_instruct": lambda: tts.inference_instruct2(pieces(text), softly, prompt, stream=True, **raw),
        "prompt_outlasts_text": lambda: zero_shot(pieces("Yes, do."), PREAMBLE + "Hi.", edge),
    }


def check_case(tts, scratch, name, size="small"):
    """The whole clip must match to 45 dB, and every 100 ms of it to 40, so that a click at a join fails."""
    stored = np.load(DATA / f"audio-{size}.npz")
    texts = [str(stored[key]) for key in TEXTS if key in stored]
    outputs = list((calls3 if size.endswith("3") else calls)(tts, scratch, *texts)[name]())
    # A case that must sound like another holds that one's name.
    audio, expected = joined(outputs), (stored[name] if stored[name].ndim else stored[str(stored[name])]) / 32768
    assert len(outputs) > 1 or not name.startswith("stream")
    assert snr(audio, expected) >= 45
    worst = max(np.mean(window**2) for window in np.split(audio - expected, range(2400, len(audio), 2400)))
    assert 10 * np.log10(np.mean(expected**2) / worst) >= 40


def check_cases_at_once(tts, scratch, names, size="small"):
    def check(name):
        (scratch / name).mkdir()
        check_case(tts, scratch / name, name, size)

    with ThreadPoolExecutor(len(names)) as threads:
        list(threads.map(check, names))
