import gzip
import io
import os
import random
import zipfile

import pytest

from cosyvoice.cli.text_input import read_document, read_lines, read_text
from cosyvoice.errors import InputError

TEXTS = [
    "",
    "Hi",
    "Hello there.\r\nIt costs $5.\n",
    "你好。",
    "一位朋友从远方来，我们都很高兴。",
    "今天天气很好我们去公园散步",
    "這是一段繁體中文，語音合成應該讀得出來。\n",
    "こんにちは、今日は良い天気ですね。",
    "안녕하세요. 오늘 날씨가 좋네요.",
    "Un café très chaud, s’il vous plaît — “merci” 😀",
    "Привет, как дела?",
    "A long opening in English. " * 20 + "然后是中文。",
]
ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "gb18030"]


class Trickle:
    def __init__(self, data, size):
        source = io.BytesIO(data)
        self.read = lambda limit: source.read(min(size, limit))


def text_of(data, size=1 << 20, encoding=None):
    pieces = list(read_text(Trickle(data, size), encoding))
    assert all(pieces)
    return "".join(pieces)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_every_encoding_however_the_bytes_are_cut(text, encoding, mark):
    for size in (1 << 20, 7, 3, 2, 1):
        assert text_of((mark + text).encode(encoding), size) == text, size


def test_utf32_is_not_taken_for_utf16():
    assert text_of("Hello 你好".encode("utf-32"), 1) == "Hello 你好"


def test_the_encoding_may_show_only_after_many_blocks():
    text = "Plain words. " * 20000 + "最后一句。"
    assert "".join(read_text(io.BytesIO(text.encode("gb18030")))) == text


@pytest.mark.parametrize("text", ["Page one.\fA hy\x02phen.\x1a", "\x1b[1mBold\x1b[0m 字\n"])
def test_stray_control_characters_are_not_binary(text):
    assert text_of(text.encode()) == text


@pytest.mark.timeout(20)
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("sentences", [["Hi.", " Then", " 更多。"], ["你好。", "再", "见"], ["Café.\n", "Oui"]])
def test_a_pipe_is_read_as_it_is_written(encoding, sentences):
    reader, writer = os.pipe()
    with open(reader, "rb") as source, open(writer, "wb", 0) as sink:
        pieces = read_text(source)
        for sentence in sentences:
            sink.write(sentence.encode(encoding))
            assert next(pieces) == sentence
        sink.close()
        assert list(pieces) == []


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (bytes(1000), "binary"),
        (gzip.compress(b"Hello there. " * 50, mtime=0), "binary"),
        (random.Random(0).randbytes(5000), "binary"),
        (b"RIFF\x24\x08\0\0WAVEfmt \x10\0\0\0\x01\0\x01\0\x80\x3e\0\0" + bytes(100), "binary"),
        ("Привет, как дела?".encode("cp1251"), "--encoding"),
        ("Zażółć gęślą jaźń.".encode("cp1250"), "--encoding"),
        ("프랑스어 문서".encode("cp949"), "--encoding"),
        (b"%PDF-1.4\n1 0 obj", "a PDF.*pdftotext"),
        (b"{\\rtf1\\ansi Hello}", "RTF"),
        ("你好，世界".encode()[:-1], "middle of a character at byte 12"),
        ("Hello".encode("utf-16")[:-1], "middle of a character at byte 10"),
        (b"\xef\xbb\xbfHello \xff", "UTF-8 but is damaged.* byte 9"),
    ],
    ids=range(12),
)
def test_refusals(data, message):
    with pytest.raises(InputError, match=message):
        text_of(data)


def test_damage_after_the_start_is_reported_with_its_place():
    with pytest.raises(InputError, match=r"UTF-8 but is damaged.* byte 900"):
        text_of("你好。".encode() * 100 + b"\xff", 64)


LEGACY = [
    ("cp1252", "I don’t think it’s ready."),
    ("latin-1", "Un café très chaud."),
    ("cp1252", "Índice de tipos: el niño está aquí."),
    ("cp949", "안녕하세요. 오늘 날씨가 좋네요."),
    ("euc_jp", "こんにちは、今日は良い天気ですね。"),
    ("shift_jis", "こんにちは、今日は良い天気ですね。"),
    ("big5", "這是一段繁體中文，語音合成應該讀得出來。"),
    ("cp1251", "Сегодня хорошая погода, и мы идём гулять в парк вместе с друзьями, а потом будем пить чай дома."),
    ("gbk", "谢谢"),
    ("utf-8", "да"),
]


@pytest.mark.parametrize(("encoding", "text"), LEGACY, ids=range(len(LEGACY)))
def test_older_encodings_are_told_or_named(encoding, text):
    for size in (1 << 20, 1):
        assert text_of(text.encode(encoding), size) == text
        assert text_of(text.encode(encoding), size, encoding) == text


def test_a_named_encoding_is_obeyed_and_checked():
    assert text_of("Zażółć".encode("cp1250"), encoding="cp1250") == "Zażółć"
    assert text_of("лл".encode("utf-8-sig"), 1, "utf-8") == "лл"
    with pytest.raises(InputError, match="ASCII but is damaged"):
        text_of(b"caf\xe9", encoding="ascii")


@pytest.mark.parametrize(
    ("member", "content", "name"),
    [
        ("word/document.xml", "", "a Word document"),
        ("xl/workbook.xml", "", "a spreadsheet"),
        ("mimetype", "application/epub+zip", "an EPUB"),
        ("notes.txt", "", "archive"),
    ],
)
def test_office_files_and_books_are_refused_by_name(tmp_path, member, content, name):
    with zipfile.ZipFile(tmp_path / "file", "w") as archive:
        archive.writestr(member, content)
    with pytest.raises(InputError, match=name):
        read_document(tmp_path / "file")


@pytest.mark.parametrize("table", ["Tea,4,250\n", "Item;Price\nTea;4\n", "Item\tPrice\nTea\t4\n"])
def test_a_table_of_several_columns_is_refused(tmp_path, table):
    (tmp_path / "a.csv").write_text(table)
    with pytest.raises(InputError, match="spreadsheet"):
        read_lines(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.txt", "One.\n\fTwo.\r\n\rFour.\n\x1a", {1: "One.", 2: "\fTwo.", 4: "Four."}),
        ("a.csv", 'One; or two.\n"Two, ""too""."\n', {1: "One; or two.", 2: 'Two, "too".'}),
        ("a.md", "---\ntitle: T\n---\n# One\n<!-- a\nb -->\nTwo.", {4: "# One", 7: "Two."}),
        ("a.html", "<style>\np {}\n</style>\n<p>One.</p>", {4: "<p>One.</p>"}),
        ("a.srt", "1\n00:00:01,000 --> 00:00:02,000\nOne.\n\n2\n00:00:03,000 --> 00:00:04,000\n2", {3: "One.", 7: "2"}),
    ],
)
def test_lines_keep_an_editors_numbers(tmp_path, name, content, lines):
    (tmp_path / name).write_bytes(content.encode())
    assert read_lines(tmp_path / name) == lines
