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


def assert_cutting_changes_nothing(frontend, text, pieces):
    sentences = drain(frontend.sentence_stream(), pieces)
    assert sentences == drain(frontend.sentence_stream(), [text])
    spoken = utterances(drain(frontend.word_stream(), pieces))
    assert spoken == utterances(drain(frontend.word_stream(), [text]))
    whole = spoken_words(" ".join(segment.text for segment in frontend.segments(text)))
    assert spoken_words(" ".join(sentence.text for sentence in sentences)) == whole
    assert spoken_words(" ".join(spoken)) == whole
