"""The simulated service: its model, voices and sentences, and the policies that can be left out of it."""

import argparse
import random
import socket
import string
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from unittest import mock

import torch

from cosyvoice import CosyVoice2, Voice
from cosyvoice.engine import scheduler
from cosyvoice.engine.admission import Admission
from cosyvoice.engine.task import RequestTask
from cosyvoice.runners.steps import Token2WavSteps
from cosyvoice.server.process import Server
from cosyvoice.server.service import Service
from cosyvoice.server.settings import Settings
from cosyvoice.voices.voice import VoicePrompt
from tools.seeded.make_checkpoint import make
from tools.simulate.card import Card, simulated

# Prompts of 3 to 5.5 s, half of which need two chunks for first audio; and the best and the worst length.
VOICES = {f"voice{index}": 75 + 9 * index for index in range(8)}
EXTREMES = {"best": 87, "worst": 90}
_draw = random.Random(0)
SENTENCES = [
    "".join(_draw.choices(string.ascii_lowercase, k=_draw.randint(4, 14))) + "." for _ in range(997)
]  # 4 to 12 s


POLICIES = {  # and how to do without each
    "giving-way": mock.patch.object(scheduler.Scheduler, "_gives_way", lambda *_: False),
    "small-batches": mock.patch.object(scheduler, "rounded_up", lambda *_: None),
    "joining": mock.patch.object(scheduler.Scheduler, "_cutting_in", lambda *_: None),
    "turns": mock.patch.object(scheduler, "_TURNS", []),
    "two-rows": mock.patch.object(Token2WavSteps, "_rows", lambda _, task: [task]),
    "later-start": mock.patch.object(RequestTask, "_outlast_next_step", lambda *_: None),
    "admission": mock.patch.object(Admission, "_fit", lambda *_: True),
}


@contextmanager
def model(args: argparse.Namespace) -> Iterator[CosyVoice2]:
    warnings.filterwarnings("ignore", "Speech for .* was cut at the length limit")
    with tempfile.TemporaryDirectory() as root, ExitStack() as held:
        for name in args.without:
            held.enter_context(POLICIES[name])
        make("small3" if args.cosyvoice3 else "small", folder := Path(root, "model"), sampled=True, endless=True)
        with simulated(folder, Card(), args.free_gb, voices_dir=Path(root, "voices")) as tts:
            for name, tokens in (VOICES | EXTREMES).items():
                prompt = VoicePrompt(torch.randn(192), tuple(range(tokens)), torch.zeros(2 * tokens, 80))
                tts.voices.add(name, Voice(prompt, "A prompt of three and a half seconds."))
            yield tts


def serve(args: argparse.Namespace, listener: socket.socket) -> None:
    with model(args) as tts, closing((service := Service(tts, Settings())).voices):
        service.warm_up()
        Server(service).run([listener])
