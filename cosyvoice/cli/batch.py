"""`cosyvoice batch`."""

import argparse
import hashlib
import json
import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cosyvoice.cli.manifest import Entry, Manifest
from cosyvoice.cli.model_options import (
    add_model_options,
    add_speech_options,
    chosen_voice,
    find_voice,
    load_model,
    side_by_side,
    speech_keywords,
)
from cosyvoice.cli.rows import Row, read_rows
from cosyvoice.cli.text_input import MARKED_UP, add_encoding_flag
from cosyvoice.errors import InputError

if TYPE_CHECKING:
    from cosyvoice import CosyVoice2, Voice

_HEADERLESS = ("pcm", "mulaw", "alaw")
_AUDIBLE_OPTIONS = ("pronunciations", "lm_file", "flow_steps", "quantize")  # the others change only rounding
_MAX_GAP_SECONDS = 10


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("batch", help="speak each row of a file into an audio file of its own")
    parser.add_argument("file", help="one text a line; or .jsonl or .csv, with a text, name, voice and so on for each")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a folder, for the files and their manifest")
    parser.add_argument("--resume", action="store_true", help="make only the files that are missing or changed")
    parser.add_argument("--join", type=Path, metavar="FILE", help="also write all rows as one file")
    parser.add_argument(
        "--gap", type=float, default=0.5, metavar="S", help="between joined rows (default: %(default)s)"
    )
    add_encoding_flag(parser)
    add_speech_options(parser)
    add_model_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from cosyvoice.audio.encode import media_type

    format, folder = args.format or "wav", args.output.expanduser()
    media_type(format)  # refuses an unknown one
    rows = read_rows(args.file, args.encoding, format)
    folder.mkdir(parents=True, exist_ok=True)
    if args.join:
        _check_join(args, format, [folder / f"{row.name}.{format}" for row in rows])
    manifest, entries = Manifest(folder), []
    with load_model(args) as tts:
        made = side_by_side(_Maker(tts, args, format, manifest, rows).make, rows, args)
        for entry, content in tqdm(made, total=len(rows), unit=" lines"):
            if "error" in entry:
                tqdm.write(f"error: {args.file}, line {entry['line']}: {entry['error']}", file=sys.stderr)
            entries.append(entry if content is None else manifest.publish(entry, content))
    manifest.rewrite(entries)
    if refused := [str(entry["line"]) for entry in entries if "error" in entry]:
        remedy = f" {args.join} was not written: mend them, and add --resume." if args.join else ""
        raise InputError(f"Of {len(rows)} lines, these were not spoken: {', '.join(refused)}.{remedy}")
    if args.join:
        manifest.rewrite(_join(entries, folder, args.join, args.gap, args.sample_rate or tts.sample_rate))


class _Maker:
    def __init__(
        self, tts: "CosyVoice2", args: argparse.Namespace, format: str, manifest: Manifest, rows: list[Row]
    ) -> None:
        self._tts, self._args, self._format, self._manifest = tts, args, format, manifest
        self._keywords, self._usual = speech_keywords(args), chosen_voice(tts, args)
        self._encode(tts.speak("", self._usual, **self._keywords).samples)  # a bad option is no row's fault
        self._voices = {key: self._find(*key) for key in {(row.voice, row.transcript) for row in rows}}
        options = [args.options.get(name) for name in _AUDIBLE_OPTIONS]
        self._setup = [str(Path(tts.model_dir).resolve()), options, format, args.sample_rate]

    def _find(self, name: str | None, transcript: str | None) -> "Voice | InputError":
        try:
            if not (name or transcript):
                return self._usual
            return find_voice(
                self._tts, name, transcript, self._args.transcribe, Path(self._args.file).expanduser().parent
            )
        except InputError as error:
            return error

    def make(self, row: Row) -> tuple[Entry, bytes | None]:
        """Its entry, and its file's content if that is new."""
        entry: Entry = {"line": row.line, "file": None, "text": row.text}
        voice, file = self._voices[row.voice, row.transcript], f"{row.name}.{self._format}"
        if isinstance(voice, InputError):
            return entry | {"error": str(voice)}, None
        usual = dict(self._keywords, speed=1.0) if "duration" in row.keywords else self._keywords
        keywords = usual | row.keywords
        asked = {name: value for name, value in keywords.items() if value is not None and value is not False}
        request = hashlib.sha256(json.dumps([row.text, voice.fingerprint, asked, self._setup], sort_keys=True).encode())
        if self._args.resume and (earlier := self._manifest.finished(file, request.hexdigest())):
            return {key: value for key, value in earlier.items() if key != "start"} | {"line": row.line}, None
        try:
            audio = self._tts.speak(row.text, voice, **keywords)
        except InputError as error:
            return entry | {"error": str(error)}, None
        if not audio.duration and Path(self._args.file).suffix.lower() in MARKED_UP:
            return entry, None
        entry |= {"file": file, "voice": row.voice or self._args.voice, "seconds": audio.duration}
        entry |= {"finish_reason": audio.finish_reason, "segments": [*map(asdict, audio.segments)]}
        return entry | {"request": request.hexdigest()}, self._encode(audio.samples)

    def _encode(self, samples: Any) -> bytes:
        from cosyvoice.audio.encode import FileEncoder

        with closing(FileEncoder(self._format, self._tts.sample_rate, self._args.sample_rate)) as file:
            file.encode(samples)
            return file.read(file.finish())


def _check_join(args: argparse.Namespace, format: str, files: list[Path]) -> None:
    from cosyvoice.audio.destination import check_destination
    from cosyvoice.audio.encode import format_for

    check_destination(path := args.join.expanduser())
    format_for(path)
    if path.resolve() in map(Path.resolve, files):
        raise InputError(f"--join would replace the row {path}. Choose another name.")
    if format in _HEADERLESS:
        raise InputError(f"--join reads the rows' files, which in {format} have no header. Use --format wav or flac.")
    if not 0 <= args.gap <= _MAX_GAP_SECONDS:
        raise InputError(f"--gap must be from 0 to {_MAX_GAP_SECONDS} seconds, not {args.gap:g}.")


def _join(entries: list[Entry], folder: Path, path: Path, gap: float, rate: int) -> list[Entry]:
    """The entries, each with its start in the joined file."""
    import numpy as np

    from cosyvoice.audio.decode import read_audio
    from cosyvoice.audio.encode import audio_file
    from cosyvoice.audio.resample import resample

    placed, position = [], 0
    with audio_file(path, rate) as file:
        for entry in entries:
            if entry.get("seconds"):
                clip, silence = read_audio(folder / entry["file"]), np.zeros(round(gap * rate) * bool(position))
                file.write(samples := np.concatenate([silence, resample(clip.samples, clip.rate, rate)]))
                entry, position = entry | {"start": (position + len(silence)) / rate}, position + len(samples)
            placed.append(entry)
    return placed
