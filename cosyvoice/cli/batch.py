"""`cosyvoice batch`: each row to a file, with a manifest from which a killed run can go on."""

import argparse
import hashlib
import json
import sys
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from cosyvoice._files import atomic_path, check_destination
from cosyvoice.audio.decode import read_audio
from cosyvoice.audio.encode import FileEncoder, audio_file, format_for, media_type
from cosyvoice.audio.resample import resample
from cosyvoice.cli.options import (
    add_model_options,
    add_speech_options,
    chosen_voice,
    find_voice,
    load_model,
    parallel_map,
    speech_keywords,
)
from cosyvoice.cli.text_input import MARKED_UP, Row, add_encoding_flag, read_rows
from cosyvoice.errors import InputError

if TYPE_CHECKING:
    from cosyvoice import CosyVoice2, Voice

_HEADERLESS = ("pcm", "mulaw", "alaw")
_AUDIBLE_OPTIONS = ("pronunciations", "lm_file", "flow_steps", "quantize")  # the others change only rounding
_MAX_GAP_SECONDS = 10
MANIFEST_NAME = "batch-manifest.jsonl"
Entry = dict[str, Any]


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
    format, folder = args.format or "wav", args.output.expanduser()
    media_type(format)  # refuses an unknown one
    rows = read_rows(args.file, args.encoding, format)
    folder.mkdir(parents=True, exist_ok=True)
    if args.join:
        _check_join(args, format, [folder / f"{row.name}.{format}" for row in rows])
    manifest, entries = Manifest(folder), []
    with load_model(args) as tts:
        made = parallel_map(_RowSpeaker(tts, args, format, manifest, rows).make, rows, args)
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


class _RowSpeaker:
    def __init__(
        self, tts: "CosyVoice2", args: argparse.Namespace, format: str, manifest: "Manifest", rows: list[Row]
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
        with closing(FileEncoder(self._format, self._tts.sample_rate, self._args.sample_rate)) as file:
            file.encode(samples)
            return file.read(file.finish())


def _check_join(args: argparse.Namespace, format: str, files: list[Path]) -> None:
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
    placed, position = [], 0
    with audio_file(path, rate) as file:
        for entry in entries:
            if entry.get("seconds"):
                clip, silence = read_audio(folder / entry["file"]), np.zeros(round(gap * rate) * bool(position))
                file.write(samples := np.concatenate([silence, resample(clip.samples, clip.rate, rate)]))
                entry, position = entry | {"start": (position + len(silence)) / rate}, position + len(samples)
            placed.append(entry)
    return placed


class Manifest:
    """What has been made in a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / MANIFEST_NAME
        self._earlier: dict[tuple[str, str, str], Entry] = {}
        for line in self._path.read_bytes().splitlines() if self._path.is_file() else []:
            with suppress(ValueError, LookupError, TypeError):  # cut short by a kill, or of a row with no file
                entry = json.loads(line)
                self._earlier[entry["file"], entry["request"], entry["sha256"]] = entry

    def finished(self, file: str, request: str) -> Entry | None:
        """The entry of a file that was made for this very request, and has not changed since."""
        if not (path := self._folder / file).is_file():
            return None
        return self._earlier.get((file, request, hashlib.sha256(path.read_bytes()).hexdigest()))

    def publish(self, entry: Entry, content: bytes) -> Entry:
        """The entry is written before its file appears, so no file that was finished lacks one."""
        entry = entry | {"sha256": hashlib.sha256(content).hexdigest()}
        with atomic_path(self._folder / entry["file"]) as scratch, self._path.open("ab+") as journal:
            scratch.write_bytes(content)
            if journal.tell() and journal.seek(-1, 2) >= 0 and journal.read(1) != b"\n":
                journal.write(b"\n")
            journal.write(_line(entry))
        return entry

    def rewrite(self, entries: Iterable[Entry]) -> None:
        with atomic_path(self._path) as scratch:
            scratch.write_bytes(b"".join(map(_line, entries)))


def _line(entry: Entry) -> bytes:
    return json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
