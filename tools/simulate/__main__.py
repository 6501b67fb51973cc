"""Listeners who play in real time, on the real engine and server over a simulated card. Every figure is simulated.

    python -m tools.simulate [--through astream pcm mp3 opus websocket] [--listeners 128 256 320 400] [--alone] [--bulk]

A listener plays a sentence of 4 to 12 s in one of 8 voices, and then asks for the next. The exit status is 1 unless,
through each interface: 128 listeners get first audio within 120 ms at p50 and 220 at p95, and 256 within 500 at p95,
with no refusal; no stream has a gap; and 400 get nine tenths of the most audio a second of any run.
The host is real, so run nothing else meanwhile.
"""

import argparse
import math
import multiprocessing
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from cosyvoice.cli.bench import has_failures, summarise, table_header, table_row, warm_up
from cosyvoice.cli.load import OK, Library, Plan, Remote, Target, run_load
from cosyvoice.server.process import bind
from tools.simulate.card import H100_FREE_GB
from tools.simulate.clients import Mp3, Opus, WebSocket
from tools.simulate.service import EXTREMES, POLICIES, SENTENCES, VOICES, model, serve

CLIENTS = {"pcm": Remote, "mp3": Mp3, "opus": Opus, "websocket": WebSocket}
FIRST_AUDIO_MS = {128: {"p50": 120, "p95": 220}, 256: {"p95": 500}}
OVERLOAD, SHARE_OF_PEAK = 400, 0.9


def shortfalls(runs: Sequence[dict[str, Any]]) -> list[str]:
    found, peak = [], max(run["audio_seconds_per_second"] for run in runs)
    for run in runs:
        listeners, own = run["streams"], []
        for name, most in FIRST_AUDIO_MS.get(listeners, {}).items():
            if (took := run["first_audio_ms"][name]) > most:
                own.append(f"first audio took {took:.0f} ms at {name}, not {most}")
        if has_failures(run) or (listeners in FIRST_AUDIO_MS and run["statuses"].keys() != {OK}):
            own.append(f"requests ended with {run['statuses']}")
        if run["underruns"]["streams"]:
            own.append(f"{run['underruns']['streams']} streams had a gap")
        if listeners == OVERLOAD and run["audio_seconds_per_second"] < SHARE_OF_PEAK * peak:
            own.append(f"{run['audio_seconds_per_second']:.0f} s of audio a second, against {peak:.0f} at the peak")
        found += [f"{listeners} listeners: {one}" for one in own]
    return found


@contextmanager
def target_for(interface: str, args: argparse.Namespace) -> Iterator[Target]:
    if interface == "astream":
        with model(args) as tts:
            yield Library(tts)
        return
    with bind("127.0.0.1", 0) as listener:
        listener.listen()  # so that the first request waits for the load
        url = "http://{}:{}".format(*listener.getsockname())
        (server := multiprocessing.get_context("spawn").Process(target=serve, args=[args, listener])).start()
    try:
        yield CLIENTS[interface](url, None)
    finally:
        server.terminate()
        server.join()


def listen(interface: str, args: argparse.Namespace) -> list[str]:
    runs = []
    with target_for(interface, args) as target:
        warm_up(target, "H", [*VOICES, *EXTREMES])
        print(f"\nSimulated, through {interface}:\n{table_header()}")
        for voice in EXTREMES if args.alone else ():
            alone = summarise(run_load(target, Plan(1, ["Go on now."], 9, math.inf, [voice])))
            print(f"{table_row(alone)}; after a prompt of the {voice} length", flush=True)
        for listeners in args.listeners:
            plan = Plan(listeners, SENTENCES, math.inf, args.seconds, list(VOICES), listen=True)
            runs.append(summarise(run_load(target, plan)))
            print(table_row(runs[-1]), flush=True)
    return [f"Through {interface}, {one}" for one in shortfalls(runs)] if runs else []


def bulk(args: argparse.Namespace) -> None:
    """By the reference's call, since `speak` would try an endless sentence twice."""

    def seconds(text: str) -> float:
        outputs = tts.inference_zero_shot(text, "", "", zero_shot_spk_id="best")
        return sum(output["tts_speech"].shape[1] for output in outputs) / tts.sample_rate

    with model(args) as tts, ThreadPoolExecutor(64) as threads:
        began = time.perf_counter()
        rate = sum(threads.map(seconds, SENTENCES[:256])) / (time.perf_counter() - began)
        sizes = tts.status().batch_sizes
    mean = sum(size * count for size, count in sizes.items()) / sum(sizes.values())
    print(f"\nSimulated, in one piece each and 64 at a time: {rate:.0f} s of audio a second, in batches of {mean:.1f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--through", nargs="*", choices=["astream", *CLIENTS], default=["astream", "pcm"])
    add("--listeners", nargs="*", type=int, default=[128, 256, 320, OVERLOAD])
    add("--seconds", type=float, default=20, help="of each run (default: %(default)s)")
    add("--alone", action="store_true", help="time one stream too")
    add("--bulk", action="store_true", help="time 256 sentences in one piece each")
    add("--without", nargs="+", choices=POLICIES, default=[], help="leave these policies out")
    add("--cosyvoice3", action="store_true")
    add("--free-gb", type=float, default=H100_FREE_GB, help="of the card, after loading (default: an H100's)")
    args = parser.parse_args()
    found = [one for interface in args.through for one in listen(interface, args)]
    if args.bulk:
        bulk(args)
    print("", *found, sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
