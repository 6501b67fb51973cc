"""A file gives the words that its writer meant to be heard, or is refused by name and line."""

import sys

import pytest

from cosyvoice import CosyVoiceError, CosyVoiceWarning, InputError
from cosyvoice.longform import read_script
from tests.support.books import write_docx, write_epub

ONE, TWO = "00:00:01,000 --> 00:00:02,000", "00:00:05,000 --> 00:00:06,000"
VTT_ONE, VTT_TWO = ONE.replace(",", "."), TWO.replace(",", ".")
EVENT = "Dialogue: 0,0:00:01.00,0:00:02.00,Default,"


@pytest.fixture
def read(tmp_path):
    def read(name, content, *arguments, **keywords):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_script(tmp_path / name, *arguments, **keywords)

    return read


def texts(script):
    return [item.text for item in script.items]


@pytest.mark.parametrize(
    ("text", "encodings"),
    [
        ("一位朋友从远方来，我们都很高兴。\n好。", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "gb18030"]),
        ("I don’t think the café is open.\nGo.", ["utf-8", "cp1252", "utf-16-le", "utf-16-be"]),
        ("こんにちは、今日は良い天気ですね。\nはい。", ["shift_jis", "euc_jp"]),
        ("안녕하세요. 오늘 날씨가 좋네요.\n네.", ["cp949"]),
        ("這是一段繁體中文，語音合成應該讀得出來。\n好。", ["big5"]),
        ("Привет, как дела?\nХорошо.", ["cp1251"]),
        ("Plain words. " * 20000 + "End.\n最后一句。", ["utf-8"]),
    ],
    ids=range(7),
)
def test_any_encoding_and_line_end(read, text, encodings):
    for encoding in encodings:
        for end in ("\n", "\r\n", "\r", "\r\r\n"):
            assert texts(read("a.txt", text.replace("\n", end).encode(encoding))) == [text], (encoding, end)


def test_a_named_encoding_is_obeyed_and_checked(read):
    assert texts(read("a.txt", "谢谢".encode("gbk"), "gbk")) == ["谢谢"]
    with pytest.raises(InputError, match=r"a.txt is not in ascii.*--encoding"):
        read("a.txt", b"caf\xe9", "ascii")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.srt", f"\ufeff1\n{ONE}\nOne.\n\n\ufeff1\n{TWO}\nTwo.\n", ["One.", "Two."]),
        ("a.srt", f"\ufeff1\n{ONE}\nOne.\ufeff1\n{TWO}\nTwo.", ["One.", "Two."]),
        ("a.srt", f"1\n{ONE}\nOne\nmore.\n\n2\n{TWO}\nTwo.\n".replace("\n", "\r\r\n"), ["One more.", "Two."]),
        ("a.srt", f"1\n\n{ONE}\n\nOne.\n\n\n2\n\n{TWO}\n\nRoom\n9", ["One.", "Room 9"]),
        ("a.srt", f"1\n{ONE}\n{{\\an8}}<font color=red>-5</font> is < 7<break/>", ["-5 is < 7<break/>"]),
        ("a.srt", f"1\n{ONE.replace('--', '-')}\nOne.\n\n2\n{TWO.replace(':', '：')}\nTwo.", ["One.", "Two."]),
        ("a.srt", f"1\n\u200f{ONE}\nOne.", ["One."]),
        ("a.vtt", f"WEBVTT\n\n{VTT_ONE}\n\nNOTE No.\nNo.\n\nname\n{VTT_TWO}\nTwo.\n\nNOTE No.", ["", "Two."]),
        ("a.vtt", f"WEBVTT\n\n{VTT_ONE}\r\r\nOne\r\r\nmore.", ["One more."]),
        ("a.vtt", f"WEBVTT\n\nSTYLE\n::cue {{ color: red }}\n\n{VTT_ONE} line:0\n<v Anna>One.", ["One."]),
        ("a.srt", f"{ONE}\n[door closes]\n(sighs) Go (or not).\n\n{TWO}\n♪ La la ♪\n(LOUD)", ["Go (or not).", ""]),
        ("a.srt", f"{ONE}\n[door closes][bang]Go [h][ào].", ["Go [h][ào]."]),
        ("a.srt", f"{ONE}\n- ♪ La la\n- Stop!\n\n{TWO}\n♪ La la\n♪ La la", ["Stop!", ""]),
        ("a.srt", f"{ONE}\n♪\nGo.\n\n{TWO}\n♪ La\nla ♪ Stop!", ["Go.", "Stop!"]),
        ("a.srt", f"{ONE}\nIf 2<3 and 5>1, go.", ["If 2<3 and 5>1, go."]),
        ("a.srt", f"{ONE}\n(the boy): Go.", ["Go."]),
        ("a.srt", f"{ONE}\nListen: at 10:30 -> 11.", ["Listen: at 10:30 -> 11."]),
        ("a.ass", f"[Script Info]\nTitle: No\n[Events]\n{EVENT},0,0,0,,{{\\i1}}One,\\Nmore.", ["One, more."]),
        ("a.ass", f"{EVENT},0,0,0,,{{\\p1}}m 0 0 l 9 9\nComment{EVENT[8:]},0,0,0,,No.", []),
        ("a.md", "One is\nwrapped.\n\n- Two\n  too.\n\n7. Three.", ["One is wrapped.", "Two too.", "7. Three."]),
        ("a.md", "<think>\nNo.\n\nNo.\n</think>\n\n| a | b |\n|---|---|", ["| a | b |\n|---|---|"]),
        ("a.html", "<nav><p>No</nav><p>One\n&lt;b&gt;<p hidden>No</p><p>Two<br>too", ["One &lt;b>", "Two too"]),
        ("a.html", "<p><ruby>漢<rp>(<rt>kan<rp>)</ruby>字。<p>Two.", ["漢字。", "Two."]),
        ("a.html", "<ruby>漢<rt>kan<rb>字<rt>ji</rt></ruby>。", ["漢字。"]),
        ("a.html", "<ul><li hidden>No<ul><li>No</ul>No<li>One.</ul><p hidden>No<p>Two.", ["One.", "Two."]),
        ("a.html", '<p>One.<span class="pagenum">3</p><p>Two.</p>', ["One.", "Two."]),
        ("a.html", '<p class="pagenum">12</p><p class="pagebreak">One.</p><p>13</p>', ["One.", "13"]),
        ("a.html", "<table><tr><td>Tea<td>4<tr><td>Milk<td>5</table>", ["Tea, 4", "Milk, 5"]),
        ("a.html", 'Word<sup>3</sup> m<sup>2</sup>.<a href="#n">4</a>', ["Word m<sup>2</sup>."]),
        ("a.html", 'See <a href="#c">4</a><a href="#n">[1]</a><sup><a href="#n">b</a></sup>.', ["See 4."]),
        ("a.json", '[\n{"text": "One."},\n"Two."\n]', ["One.", "Two."]),
        ("a.csv", "name|text\na|One, more.\n", ["One, more."]),
        ("a.csv", "\nname,text\na,One.\n", ["One."]),
        ("a.csv", "My lines;\n\nText;speed\nOne.;1,5\nText;speed\nTwo.;\n", ["One.", "Two."]),
        ("a.csv", 'One; or two.\n"Two, ""too""."\n', ["One; or two.", 'Two, "too".']),
        ("a.tsv", 'text\tname\n"One\nmore."\ta\n', ["One\nmore."]),
        ("a.tsv", '"name"\t"text"\n"a"\t"One."\n', ["One."]),
        ("a.tsv", 'name\ttext\na\t"Go," she said.\n', ["Go, she said."]),
        ("a.txt", "One.\n\fTwo.\r\n\rFour.\n\x1a", ["One.", "\fTwo.", "Four."]),
        (
            "a.txt",
            f"{'The bus ' * 6}is\nlate.\n\nand one\nand two.",
            [f"{'The bus ' * 6}is late.", "and one", "and two."],
        ),
    ],
)
def test_only_the_words_are_read(read, name, content, expected):
    assert texts(read(name, content, "utf-8", by_line=True)) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.srt", f"1\n{ONE}\nOne.\n\n2\n-{TWO}\nTwo.", "line 6: Write a cue's times"),
        ("a.srt", "1\n00:00:02,000 --> soon\nHi", "line 2: Write"),
        ("a.srt", f"1\n{ONE}\nOne.\n\n2\n{TWO.replace('-->', '')}\nTwo.", "line 6: Write"),
        ("a.srt", f"1\n{ONE}\nOne.\n\n2\nTwo.", "line 5 belongs to no cue"),
        ("a.srt", "00:02.000 --> 00:01.000\nHi", "line 1: .* before it"),
        ("a.srt", "Hello.", "line 1 belongs to no cue"),
        ("a.vtt", f"WEBVTT\n\n{VTT_ONE}\nOne.\n\nTwo.\n", "line 6 belongs to no cue"),
        ("a.ass", "[Events]\nDialogue: 0,soon,0:00:02.00,Default,,0,0,0,,Hi", "line 2 .* bad time"),
        ("a.ass", f"[Events]\n{EVENT}Hi", "line 2 lacks a field"),
        ("a.ass", "Hello.", "is not in the ASS"),
        ("a.sbv", "0:00:01.000,0:00:02.000\nHi", "no kind"),
        ("a.txt", "0:00:01.000,0:00:02.000\nHi", "not plain text"),
        ("a.txt", r"{\rtf1\ansi Hello}", "not plain text"),
        ("a.txt", bytes(1000), "not text"),
        ("a.pdf", "%PDF-1.4", "no kind"),
        ("a.epub", "Hello.", "cannot be read as EPUB"),
        ("a.jsonl", '{"text": "Hi"}\n{"text": ', "line 2 is not a row of JSON"),
        ("a.jsonl", '["Hi"]', "line 1 has no text"),
        ("a.json", '[\n"Hi",\n]', "line 3 is not"),
        ("a.json", '["Hi", {"name": "a"}]', "item 2 has no text"),
        ("a.jsonl", '{"text": "Hi", "seed": 1.5}', "seed must be a whole number"),
        ("a.csv", "name,text\na,Hi, there\n", "line 2 .* more cells"),
        ("a.csv", 'text,speed\n"Hi\nthere",1\nHo,fast\n', "line 4: speed must be a number"),
        ("a.csv", 'text\n"Hi\nHo\n', "line 2 cannot be read"),
        ("a.csv", "words,name\nHi,a\n", "line 1 .* 'text'"),
        ("a.csv", "Item;Price\nTea;4\n", "several columns"),
        ("a.tsv", 'name\ttext\na\t"Go now.\nb\tAnd stay."\n', "line 2 .* runs on into later rows"),
    ],
)
def test_a_fault_is_refused_by_name_and_line(read, name, content, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read(name, content)


def test_too_much_is_refused_before_it_is_parsed(read, tmp_path):
    with pytest.raises(InputError, match="1,000,000 lines"):
        read("a.jsonl", "x\n" * 1_000_001)
    with (tmp_path / "b.jsonl").open("wb") as sparse:
        sparse.truncate(5 * 10**9)
    with pytest.raises(InputError, match="over 50 MB"):
        read_script(tmp_path / "b.jsonl")


def test_a_table_and_json_give_the_same_rows(read):
    listed = read("a.jsonl", '\n{"text": "Hi", "voice": "john", "seed": 3}\n{"text": "Ho", "speed": 1.5}')
    with pytest.warns(CosyVoiceWarning, match="ignoring notes"):
        tabled = read("a.csv", "Text;voice;seed;speed;notes\r\nHi;john;3.0;;x\r\nHo;;;1.5\r\n".encode("utf-16"))
    for script in (listed, tabled):
        found = [(item.line, item.text, item.voice, item.options) for item in script.items]
        assert found == [(2, "Hi", "john", {"seed": 3}), (3, "Ho", None, {"speed": 1.5})]


def test_rolling_captions_say_each_line_once_and_a_cry_twice(read):
    cues = [(1, 2, " \nroom<00:00:01.500><c> nine</c>"), (2, 2.01, "room nine\n "), (2.01, 3, "room nine\nis open")]
    cues += [(3, 3.01, "is open\n "), (3.01, 4, "is open\nnow"), (8, 9, "No!"), (9, 10, "No!")]
    content = "WEBVTT\n\n" + "".join(f"00:{start:06.3f} --> 00:{end:06.3f}\n{text}\n\n" for start, end, text in cues)
    found = [(item.text, item.start, item.end) for item in read("a.vtt", content).items]
    assert found == [("room nine is open now", 1, 4), ("No!", 8, 9), ("No!", 9, 10)]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("The bus leaves from", "Gate 7.", ["The bus leaves from Gate 7."]),
        ("The bus...", "...is late.", ["The bus is late."]),
        ("The bus...", "Never mind.", None),
        ("The bus is late.", "iPhones too.", None),
        ("车晚点了", "我们走吧", None),
        ("ANNA: The bus", "BEN: is late.", ["The bus", "is late."]),
    ],
)
def test_a_sentence_across_cues_is_one_item(read, first, second, expected):
    content = f"{ONE}\n{first}\n\n00:00:02,100 --> 00:00:03,000\n{second}"
    assert texts(read("a.srt", content)) == (expected or [first, second])


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.vtt", f"{VTT_ONE}\n<v.loud Dr Lee>One.</v> <v Ben>Two.\n\n{VTT_TWO}\nThree.", ["Dr Lee", "Ben", None]),
        ("a.srt", f"{ONE}\n- MAN 2 (V.O.): One.\n- Anna: Two.\n\n{TWO}\nThree.", ["MAN 2", "Anna", "Anna"]),
        ("a.srt", f"{ONE}\n[anna] One.\n- Two.\n\n{TWO}\n小明：Three.", ["anna", None, "小明"]),
        ("a.srt", f"{ONE}\n(Anna): One.\n- Two.\n\n{TWO}\n(sighs) Three.", ["Anna", None, None]),
        ("a.ass", f"{EVENT}A,0,0,0,,One.\n{EVENT},0,0,0,,Two.\n{EVENT}B,0,0,0,,Three.", ["A", None, "B"]),
    ],
)  # fmt: skip
def test_speakers_are_told_and_their_labels_left_out(read, name, content, expected):
    script = read(name, content, speakers=["ANNA", "小明"])
    assert (texts(script), [item.speaker for item in script.items]) == (["One.", "Two.", "Three."], expected)


def test_a_line_that_another_actor_repeats_is_spoken_again(read):
    script = read("a.ass", "\n".join(f"{EVENT}{actor},0,0,0,,Good morning to you all." for actor in "AAB"))
    assert [item.speaker for item in script.items] == ["A", "B"]


def test_no_two_rows_have_one_number(read):
    script = read("a.txt", "One.\u2028Two.\u2028Three.\n\nFour.", by_line=True)
    assert [item.line for item in script.items] == [1, 2, 3, 5]


def chapters(script):
    return [(item.chapter, " ".join(item.text.split())) for item in script.items]


def test_plain_text_has_chapters_and_no_page_numbers(read):
    text = "Hi.\n\nCHAPTER I. The Bus\n\nIt is\n\n12\n\fvery late.[Pg 13]\n\n- 14 -\n\n1984\n\n"
    text += "Part Two of it was good.\n第二章 车\n好。"
    assert chapters(read("a.txt", text)) == [
        (None, "Hi."),
        ("CHAPTER I. The Bus", "CHAPTER I. The Bus It is very late. 1984 Part Two of it was good."),
        ("第二章 车", "第二章 车 好。"),
    ]


def test_spaces_at_the_ends_of_lines_hide_no_chapter(read):
    assert [item.chapter for item in read("a.txt", "Hi. \n \nChapter 2\t\n \nGo.").items] == [None, "Chapter 2"]


def test_markdown_has_chapters_and_tags(read):
    script = read("a.md", "--- \ntitle: 'T' \nauthor: Ann\n--- \n# T\n## *One*\n### Deep\n## [Two](/a)\n")
    assert (script.title, script.author) == ("T", "Ann")
    assert [(item.line, item.chapter) for item in script.items] == [(5, "T"), (6, "One"), (7, None), (8, "Two")]


def test_an_epub_has_the_chapters_of_its_contents_or_else_of_its_headings(tmp_path):
    page, note = '<span epub:type="pagebreak">12</span>', '<a epub:type="noteref" href="#n">one</a>'
    pages = [
        '<img src="cover.png" alt="Cover"/>',
        f'<h1>I</h1><p>It is {page}late.{note}</p><h1 id="b">II</h1>',
        "End.",
    ]
    contents = [("Cover", "0.xhtml"), ("First", "1.xhtml"), ("Second", "1.xhtml#b")]
    script = read_script(write_epub(tmp_path / "a.epub", pages, contents))
    assert (script.title, script.author) == ("The Late Bus", "Zoë Marsh")
    assert chapters(script) == [("First", "I"), (None, "It is late."), ("Second", "II"), (None, "End.")]
    assert [item.chapter for item in read_script(write_epub(tmp_path / "a.epub", pages)).items] == [
        "I",
        None,
        "II",
        None,
    ]
    with pytest.raises(InputError, match="DRM"):
        read_script(write_epub(tmp_path / "a.epub", pages, **{"META-INF/rights.xml": "<rights/>"}))


def test_a_chapter_starts_at_its_anchor_or_else_with_its_file(tmp_path):
    pages, contents = ['Loose<h1 id="a">I</h1>', "II"], [("First", "0.xhtml#a"), ("Second", "1.xhtml#gone")]
    script = read_script(write_epub(tmp_path / "a.epub", pages, contents))
    assert chapters(script) == [(None, "Loose"), ("First", "I"), ("Second", "II")]


def test_a_docx_is_read_without_its_contents_or_note_marks(tmp_path, monkeypatch):
    paragraphs = [("toc 1", "One 3"), ("heading 1", "One"), ("Normal", "Room 9^ is open."), ("heading 1", "Two")]
    script = read_script(path := write_docx(tmp_path / "a.docx", paragraphs))
    assert (script.title, script.author) == ("Notes", "Ann")
    assert chapters(script) == [("One", "One"), (None, "Room 9 is open."), ("Two", "Two"), (None, "A note.")]
    monkeypatch.setitem(sys.modules, "mammoth", None)
    with pytest.raises(CosyVoiceError, match=r"\[books\]"):
        read_script(path)
