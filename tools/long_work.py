"""Time and memory of a book and of ten times as much, and what a one-word correction then costs.

python -m tools.long_work [--sentences 6000] [--format wav] [--seconds 0.2]

A STAND-IN TAKES THE MODEL'S PLACE: it gives each sentence `--seconds` of noise at once. The reader, the demo's text
frontend, the loop, the cache and the writer are the real ones, so the figures are what they add to a model's own time.
Each run is a process of its own.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from cosyvoice._assets import DEMO_MODEL


def write_book(path: Path, sentences: int) -> None:
    """Of 16 words each, five to a paragraph and 200 to a chapter: 6,000 are a novel of about ten hours."""
    words, chance = (DEMO_MODEL / "words.txt").read_text().split(), random.Random(0)
    with path.open("w") as book:
        for index in range(sentences):
            book.write(f"\n\n# Chapter {index // 200 + 1}" * (index % 200 == 0) + ("\n\n" if index % 5 == 0 else " "))
            book.write(" ".join(chance.choices(words, k=16)).capitalize() + ".")


def measure(args: argparse.Namespace) -> dict[str, float]:
    from cosyvoice import Audio, CosyVoice2, TimedSegment
    from cosyvoice.longform import Narrator, TakeCache, read_script, write_file

    noise, made = np.random.default_rng(0).normal(0, 0.1, round(args.seconds * 24000)).astype(np.float32), []

    class StandIn(CosyVoice2):
        def speak_sentence(self, sentence, *_, **__):
            made.append(None)
            segment = TimedSegment(sentence.text, sentence.source_text, 0, args.seconds, "stop")
            return Audio(noise, self.sample_rate, segments=(segment,))

    def watch() -> None:
        while True:
            memory[1] = max(memory[1], process.memory_info().rss)
            time.sleep(0.05)

    with StandIn("demo") as tts:
        process, began = psutil.Process(), (time.perf_counter(), time.process_time())
        memory = [process.memory_info().rss] * 2
        threading.Thread(target=watch, daemon=True).start()
        # Gaps in proportion to the speech, of which a real sentence has about 6 s.
        pause, cache = 0.8 * min(args.seconds / 6, 1), TakeCache(args.run / "cache", 1000)
        narrator = Narrator(tts, resume=True, cache=cache, paragraph_pause=pause)
        write_file(narrator, read_script(args.run / "book.md"), args.run / f"book.{args.format}")
        wall, cpu = time.perf_counter() - began[0], time.process_time() - began[1]
    return {"made": len(made), "wall": wall, "cpu": cpu, "loaded": memory[0] / 1e6, "peak": memory[1] / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sentences", type=int, default=6000, help="of the smaller book")
    parser.add_argument("--format", default="wav")
    parser.add_argument("--seconds", type=float, default=0.2, help="of the stand-in's audio for a sentence")
    parser.add_argument("--run", type=Path, help=argparse.SUPPRESS)
    if (args := parser.parse_args()).run:
        print(json.dumps(measure(args)))
        return
    print(f"A stand-in for the model gives {args.seconds:g} s a sentence; the book is written as {args.format}.")
    print("sentences  run         made   wall s    CPU s  CPU ms a sentence  MB loaded  MB at peak")
    for size in (args.sentences, 10 * args.sentences):
        with tempfile.TemporaryDirectory() as folder:
            write_book(book := Path(folder, "book.md"), size)
            for name in ("first", "corrected"):
                command = [sys.executable, "-m", "tools.long_work", *sys.argv[1:], "--run", folder]
                got = json.loads(subprocess.check_output(command))
                times = f"{got['wall']:8.1f} {got['cpu']:8.1f} {1000 * got['cpu'] / size:18.2f}"
                print(
                    f"{size:9}  {name:9} {got['made']:6} {times} {got['loaded']:10.0f} {got['peak']:11.0f}", flush=True
                )
                head, _, tail = book.read_text().rpartition(" ")
                book.write_text(f"{head} corrected {tail}")


if __name__ == "__main__":
    main()
