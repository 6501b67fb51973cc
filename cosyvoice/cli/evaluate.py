"""`cosyvoice eval`."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cosyvoice.cli.model_options import add_model_options, chosen_voice, load_model
from cosyvoice.cli.text_input import add_encoding_flag, read_text_file
from cosyvoice.errors import InputError

if TYPE_CHECKING:
    from cosyvoice.cli.recital import Recital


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
    from tqdm import tqdm

    from cosyvoice.audio.decode import read_audio
    from cosyvoice.cli.recital import report
    from cosyvoice.listener.scoring import Judge

    sentences, recital = _sentences(args), None
    if args.recordings:
        recordings = (read_audio(_numbered(args.recordings, index)) for index in range(len(sentences)))
        clips = [(clip.samples, clip.rate) for clip in recordings]
    if args.save:
        args.save.mkdir(parents=True, exist_ok=True)
    judge = Judge(args.whisper, args.language or (None if args.file else "en"))
    if not args.recordings:
        recital = _recite(args, sentences)
        clips = [(take.audio.samples, take.audio.sample_rate) for take in recital.takes]
    heard = [judge.transcribe(*clip) for clip in tqdm(clips, "listening", disable=None, leave=False)]
    result = report([judge.score(*pair, args.unit) for pair in zip(sentences, heard, strict=True)], args.unit, recital)
    print(json.dumps(result, ensure_ascii=False, indent=1) if args.json else _readable(result))


def _sentences(args: argparse.Namespace) -> list[str]:
    from cosyvoice.listener.scoring import bundled_sentences, split_sentences

    sentences = split_sentences(read_text_file(args.file, args.encoding)) if args.file else bundled_sentences()
    sentences = sentences[: args.limit]
    if not any(map(str.isalnum, "".join(sentences))):
        raise InputError(f"{args.file} holds no words. Write one sentence on each line.")
    return sentences


def _recite(args: argparse.Namespace, sentences: list[str]) -> "Recital":
    from cosyvoice.cli.recital import recite

    with load_model(args) as tts:
        voice = chosen_voice(tts, args)
        recital = recite(tts, sentences, mode=args.mode, at_once=args.at_once, seed=args.seed, voice=voice)
    if args.save:
        for index, take in enumerate(recital.takes):
            take.audio.save(_numbered(args.save, index))
    return recital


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
