import json
import re
from pathlib import Path

CASES = [
    json.loads(line)
    for line in (Path(__file__).parents[1] / "data" / "text_cases.jsonl").read_text(encoding="utf-8").splitlines()
]


def count_bytes(text):
    return len(text.encode())


def count_words(text):
    """About what the published tokenizer counts: one for a word, a Chinese character or a mark."""
    return len(re.findall(r"[A-Za-z]+|\S", text))


def spoken_words(text):
    return re.findall(r"[A-Za-z]+|\w", text)


def drain(stream, pieces):
    return [item for piece in pieces for item in stream.feed(piece)] + list(stream.finish())


def cut_up(text, random, longest=9):
    pieces = []
    while text:
        size = random.randint(1, longest)
        pieces.append(text[:size])
        text = text[size:]
    return pieces


def utterances(spans):
    return "".join(span.text + "\0" * span.is_complete for span in spans).split("\0")
