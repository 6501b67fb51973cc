"""Fuzz the text frontend, or the reading of text files and the writing of subtitles. Needs atheris.

python -m tools.fuzz.text frontend|files CORPUS_FOLDER -max_total_time=600 -rss_limit_mb=2048 -timeout=20
"""

import re
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["cosyvoice.text", "cosyvoice.longform"]):
    from cosyvoice import InputError, TimedSegment
    from cosyvoice.longform import read_script
    from cosyvoice.longform.subtitles import write_subtitles
    from cosyvoice.text import CONTROL_TAGS, MAX_TOKENS, TextFrontend, is_speakable

from tests.text.readings import READINGS
from tests.text.support import CASES, assert_cutting_changes_nothing, count_bytes

FRONTEND = TextFrontend(count_bytes, {"New York": "the city", "__x__": "[h]"}, (*CONTROL_TAGS, "[h]", "[áng]"))
SUFFIXES = (".txt", ".md", ".html", ".csv", ".tsv", ".json", ".srt", ".vtt", ".ass", ".jsonl")
ENCODINGS = ("utf-8", "utf-16", "utf-16-le", "gb18030", "cp1252", "cp932", "cp949")


def frontend(data: bytes, folder: Path) -> None:
    text, size = data.decode(errors="ignore"), len(data) % 7 + 1
    is_speakable(text)
    for segment in FRONTEND.segments(text, (None, "en", "zh", "ja")[len(data) % 4]):
        assert 0 < count_bytes(segment.text) <= MAX_TOKENS
        assert not re.search("[\0\U000f0000-\U000fffff]", segment.text + segment.source)
    assert_cutting_changes_nothing(FRONTEND, text, [text[i : i + size] for i in range(0, len(text), size)])


def files(data: bytes, folder: Path) -> None:
    path = folder / f"in{SUFFIXES[len(data) % len(SUFFIXES)]}"
    path.write_bytes(data)
    try:
        script = read_script(path, (None, None, *ENCODINGS)[len(data) % 9], by_line=len(data) % 4 < 2)
    except InputError:
        return
    text = "\n".join(str(item.text) for item in script.items)
    for name in ("out.srt", "out.vtt"):
        write_subtitles(folder / name, [TimedSegment(text, text, 0, 1, "stop")])
        content = (folder / name).read_bytes().decode()
        assert content.count("-->") <= 1 and content.count("\n\n") <= 1 + name.endswith("vtt")
        assert not re.search(r"<[/\w][^<>]*>|\{\\", content)


def main() -> None:
    target, corpus = {"frontend": frontend, "files": files}[sys.argv.pop(1)], Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for index, text in enumerate([*(case["text"] for case in CASES), *dict(READINGS)]):
        encoding = ENCODINGS[index % len(ENCODINGS)] if target is files else "utf-8"
        (corpus / f"seed-{index}").write_bytes(text.encode(encoding, errors="replace"))
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        atheris.Setup(sys.argv, lambda data: target(data, Path(folder)))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
