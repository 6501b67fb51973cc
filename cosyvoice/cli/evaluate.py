"""`cosyvoice eval`: speak sentences with a clock running, and score what Whisper hears."""

import argparse
import json
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from tqdm import tqdm

from cosyvoice._files import check_distinct
from cosyvoice.audio.decode import read_audio
from cosyvoice.cli.options import add_encoding_flag, add_model_options, chosen_voice, input_files, load_model
from cosyvoice.errors import InputError
from cosyvoice.longform import read_script

if TYPE_CHECKING:
    from cosyvoice import Audio, CosyVoice2
    from cosyvoice.listener.scoring import Score, Unit

Mode = Literal["whole", "stream", "interleave"]


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("eval", help="measure how well Whisper understands a model")
    parser.add_argument("-f", "--file", help="a text file with a sentence a line (default: 50 English announcements)")
    add_encoding_flag(parser)
    parser.add_argument("--limit", type=_positive, metavar="N", help="take only the first N sentences")
    parser.add_argument("--language", help="of the sentences, as Whisper's code (default: en without --file)")
    parser.add_argument("--unit", choices=["word", "character"], default="word", help="what errors are counted in")
    parser.add_argument("--mode", choices=["whole", "stream", "interleave"], default="whole")
    parser.add_argument("--at-once", type=_positive, default=1, metavar="N", help="requests in progress together")
    parser.add_argument("--voice", help="a voice's name, or a recording to clone")
    parser.add_argument("--transcript", help="what that recording says")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="print the result, with every sentence, as JSON")
    folder = parser.add_mutually_exclusive_group()
    folder.add_argument("--save", type=Path, metavar="FOLDER", help="keep the speech, as 001.wav, 002.wav and so on")
    folder.add_argument("--recordings", type=Path, metavar="FOLDER", help="score such files, and load no model")
    add_model_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from cosyvoice.listener.scoring import Judge

    sentences, eval_run = _sentences(args), None
    if args.recordings:
        recordings = (read_audio(_numbered(args.recordings, index)) for index in range(len(sentences)))
        clips = [(clip.samples, clip.rate) for clip in recordings]
    if args.save:
        args.save.expanduser().mkdir(parents=True, exist_ok=True)
    judge = Judge(args.whisper, args.language or (None if args.file else "en"))
    if not args.recordings:
        eval_run = _speak(args, sentences)
        clips = [(utterance.audio.samples, utterance.audio.sample_rate) for utterance in eval_run.utterances]
    heard = [judge.transcribe(*clip) for clip in tqdm(clips, "listening", disable=None, leave=False)]
    result = report([judge.score(*pair, args.unit) for pair in zip(sentences, heard, strict=True)], args.unit, eval_run)
    print(json.dumps(result, ensure_ascii=False, indent=1) if args.json else _readable(result))


def _sentences(args: argparse.Namespace) -> list[str]:
    from cosyvoice.listener.scoring import bundled_sentences, split_sentences

    items = read_script(args.file, args.encoding, by_line=True).items if args.file else []
    sentences = split_sentences("\n".join(str(item.text) for item in items)) if args.file else bundled_sentences()
    sentences = sentences[: args.limit]
    if not any(map(str.isalnum, "".join(sentences))):
        raise InputError(f"{args.file} holds no words. Write one sentence on each line.")
    return sentences


def _speak(args: argparse.Namespace, sentences: list[str]) -> "EvalRun":
    with load_model(args) as tts:
        files = [_numbered(args.save, index) for index in range(len(sentences))] if args.save else []
        check_distinct(files, input_files(tts, args))
        voice = chosen_voice(tts, args)
        eval_run = speak_sentences(tts, sentences, mode=args.mode, at_once=args.at_once, seed=args.seed, voice=voice)
    for file, utterance in zip(files, eval_run.utterances, strict=False):
        utterance.audio.save(file)
    return eval_run


def _numbered(folder: Path, index: int) -> Path:
    return folder / f"{index + 1:03}.wav"


def _readable(result: dict[str, Any]) -> str:
    lines = [
        f"{number:03}  said:  {sentence['text']}\n     heard: {sentence['heard']}"
        for number, sentence in enumerate(result["sentences"], 1)
        if sentence["errors"]
    ]
    lines.append("{unit} error rate: {error_rate:.1%} ({errors} of {length})".format_map(result))
    lines.append("by digit, however numbers are written: {error_rate_by_digit:.1%}".format_map(result))
    if "runaways" in result:
        lines += [
            f"runaways: {result['runaways']} of {len(result['sentences'])} sentences",
            "time: {wall_s:.1f} s for {audio_s:.1f} s of audio".format_map(result),
            "first audio: median {median_first_audio_s:.2f} s".format_map(result),
        ]
    return "\n".join(lines)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("expected a whole number of at least 1")
    return int(text)


@dataclass(frozen=True)
class Utterance:
    audio: "Audio"
    first_audio_s: float

    @property
    def runaway(self) -> bool:
        """Whether the LM was cut off, rather than stopping by itself."""
        return self.audio.finish_reason == "length"


@dataclass(frozen=True)
class EvalRun:
    utterances: list[Utterance]
    wall_s: float


def speak_sentences(
    tts: "CosyVoice2", sentences: Sequence[str], *, mode: Mode = "whole", at_once: int = 1, seed: int = 0, **speech: Any
) -> EvalRun:
    """Sentence i gets `seed + i`, whatever the mode. `speech` holds keywords of `speak` and `stream`."""

    def speak(index: int) -> Utterance:
        return _timed(tts, sentences[index], mode, seed=seed + index, **speech)

    speak(0)  # not timed: the first request also prepares the voice
    started = time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        utterances = list(pool.map(speak, range(len(sentences))))
    return EvalRun(utterances, time.perf_counter() - started)


def _timed(tts: "CosyVoice2", text: str, mode: Mode, **speech: Any) -> Utterance:
    from cosyvoice import Audio

    started = time.perf_counter()
    if mode == "whole":
        return Utterance(tts.speak(text, **speech), time.perf_counter() - started)
    interleave = mode == "interleave"
    source = iter(re.findall(r"\s*\S+", text)) if interleave else text
    arrivals = [(chunk, time.perf_counter()) for chunk in tts.stream(source, interleave=interleave, **speech)]
    samples = np.concatenate([np.zeros(0, np.float32), *(chunk.samples for chunk, _ in arrivals)])
    cut = any(chunk.finish_reason == "length" for chunk, _ in arrivals)
    first = next((when for chunk, when in arrivals if len(chunk.samples)), time.perf_counter())
    return Utterance(Audio(samples, tts.sample_rate, "length" if cut else "stop"), first - started)


def report(scores: Sequence["Score"], unit: "Unit", eval_run: EvalRun | None) -> dict[str, Any]:
    """The result as JSON. Recordings made elsewhere have no `eval_run`, and so no runaways or timing."""
    from cosyvoice.listener.scoring import error_rate, error_rate_by_digit

    summary: dict[str, Any] = {
        "unit": unit,
        "error_rate": error_rate(scores),
        "error_rate_by_digit": error_rate_by_digit(scores),
        "errors": sum(each.errors for each in scores),
        "length": sum(each.length for each in scores),
    }
    sentences = [dict(vars(each)) for each in scores]
    if eval_run:
        for sentence, utterance in zip(sentences, eval_run.utterances, strict=True):
            sentence.update(
                runaway=utterance.runaway, audio_s=utterance.audio.duration, first_audio_s=utterance.first_audio_s
            )
        summary.update(
            runaways=sum(utterance.runaway for utterance in eval_run.utterances),
            audio_s=sum(utterance.audio.duration for utterance in eval_run.utterances),
            wall_s=eval_run.wall_s,
            median_first_audio_s=median(utterance.first_audio_s for utterance in eval_run.utterances),
        )
    return summary | {"sentences": sentences}
