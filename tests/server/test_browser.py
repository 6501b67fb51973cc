"""The page, in headless Chromium, whose microphone hears a real recording."""

import re
import shutil
import signal
from contextlib import contextmanager

import numpy as np
import pytest
import soundfile

from cosyvoice._assets import DEFAULT_VOICE_AUDIO
from cosyvoice.listener.scoring import Judge, error_rate_by_digit, score
from tests.server.support import (
    LONG_TEXT,
    PATIENCE,
    RECORDING,
    TRANSCRIPT,
    VOICES,
    assert_same_speech,
    decoded,
    serve_command,
    serving,
    streamed,
    wait_for,
)

pytestmark = pytest.mark.slow
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *("--use-fake-device-for-media-stream", "--deny-permission-prompts"),
]
NOTE_SCHEDULED_SOUND = """
    window.scheduled = [];
    const start = AudioBufferSourceNode.prototype.start;
    AudioBufferSourceNode.prototype.start = function (at) {
        window.scheduled.push({ at, samples: this.buffer.length });
        window.audioContext = this.context;
        start.call(this, at);
    };
"""
PAINTED_PIXELS = """canvas => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height)
    .data.filter((value, index) => index % 4 == 3 && value).length"""
PHONE = {"width": 390, "height": 660}


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    soundfile.write(
        speech := tmp_path_factory.mktemp("microphone") / "speech.wav", *soundfile.read(DEFAULT_VOICE_AUDIO)
    )
    flags = [*FLAGS, f"--use-file-for-fake-audio-capture={speech}"]
    expect.set_options(timeout=1000 * PATIENCE)
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=program, args=flags) as browser:
        yield browser


@pytest.fixture(scope="module")
def listener():
    return Judge("openai/whisper-base", "en")


@contextmanager
def opened(browser, url, **options):
    with browser.new_page(**{"permissions": ["microphone"], "locale": "en-GB", **options}) as page:
        faults = []
        page.set_default_timeout(1000 * PATIENCE)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: url in request.url or faults.append(request.url))
        page.add_init_script(NOTE_SCHEDULED_SOUND)
        page.goto(url)
        yield page
        assert not faults


@pytest.fixture
def page(browser, server):
    with opened(browser, server.url, viewport=PHONE) as page:
        expect(page.locator("#voice")).to_have_value("preset")
        yield page


def note(page, place):
    return expect(page.locator(f"#{place}-note"))


def downloaded(page, name="speech.wav"):
    with page.expect_download() as download:
        page.click("#download[href]")
    samples, rate = soundfile.read(download.value.path(), dtype="int16")
    assert (download.value.suggested_filename, rate) == (name, 24000)
    return samples


def spoken(page, text="Hi."):
    page.fill("#text", text)
    page.fill("#seed", "1")
    page.click("#speak")
    return downloaded(page)


def choose(page, path=DEFAULT_VOICE_AUDIO):
    page.set_input_files("#upload", path)
    note(page, "recording").to_contain_text(f"Using “{path.name}”")


def record(page, seconds):
    page.click("#record")
    expect(page.locator("#timer")).to_have_text(re.compile(rf"^([{seconds}-9]|\d\d) s of 29"))


def test_speech_is_played_drawn_timed_and_downloaded(page, tts):
    assert page.locator("#waveform").evaluate(PAINTED_PIXELS) == 0
    page.fill("#instruction", "Slowly")
    page.fill("#speed", "1.5")
    page.fill("#text", "Hi.")
    page.click("#speak")
    samples = downloaded(page)
    seed = int(page.inner_text("#seed-used"))
    assert_same_speech(samples.tobytes(), streamed(tts, instruction="Slowly", speed=1.5, seed=seed))
    assert sum(sound["samples"] for sound in page.evaluate("scheduled")) == len(samples)
    assert int(page.inner_text("#first-audio").removesuffix(" ms")) > 0
    expect(page.locator("#stop")).to_be_disabled()  # it has played to its end
    assert page.locator("#waveform").evaluate(PAINTED_PIXELS) > 1000
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    note(page, "text").to_be_empty()  # only the demo has words that it does not know


@pytest.mark.parametrize("button", ["#stop", "#record"])
def test_it_plays_while_streaming_and_stopping_or_recording_ends_the_work(page, server, button):
    whole = spoken(page)
    page.fill("#text", LONG_TEXT)
    page.click("#speak")
    expect(page.locator("#made-in")).to_have_text("–")  # the new speech has begun to arrive
    assert page.evaluate("audioContext.state") == "running"
    assert server.metric("cosyvoice_open_requests") == 1
    page.click(button)
    server.wait_until_idle()
    assert server.metric("cosyvoice_requests_total", outcome="cancelled") == 1
    assert page.evaluate("audioContext.state") == "closed"
    note(page, "result").to_contain_text("only the start")
    assert len(downloaded(page, "speech-incomplete.wav"))
    page.click("#previous")
    assert np.array_equal(downloaded(page), whole)


def test_a_failure_loses_no_speech_and_offers_no_part_as_whole(page, break_engine):
    whole = spoken(page)
    page.fill("#text", "a" * 5000)
    page.click("#speak")
    note(page, "text").to_have_text("This is too long. Shorten it to 4096 characters.")
    assert np.array_equal(downloaded(page), whole)
    break_engine(1)
    page.fill("#text", LONG_TEXT)
    page.click("#speak")
    note(page, "speak").to_contain_text("cut off")
    if page.inner_text("#result-note"):  # unless the browser dropped the audio that came with the break
        assert len(downloaded(page, "speech-incomplete.wav")) != len(whole)
        page.click("#previous")
    assert np.array_equal(downloaded(page), whole)


def test_a_voice_is_saved_once_in_view_and_deleted(page, tts):
    expect(page.locator("#delete")).to_be_disabled()
    expect(page.locator("#voice option:checked")).to_have_text("preset (built in)")
    choose(page)
    page.fill("#transcript", TRANSCRIPT)
    assert_same_speech(spoken(page).tobytes(), streamed(tts, voice=tts.clone(RECORDING, TRANSCRIPT)))
    posts = []
    page.route(f"**{VOICES}", lambda route: posts.append(route) if route.request.method == "POST" else route.fallback())
    page.fill("#name", "me #1")
    page.dblclick("#save")
    note(page, "save").to_have_text("Saving…")
    note(page, "save").to_be_in_viewport(ratio=1)
    wait_for(lambda: page.title() and posts)  # Playwright runs handlers only during its own calls
    posts[0].continue_()
    note(page, "save").to_have_text("Saved the voice “me #1”.")
    note(page, "save").to_be_in_viewport(ratio=1)
    assert len(posts) == 1 and tts.voices.get("me #1").transcript == TRANSCRIPT
    page.unroute(f"**{VOICES}")
    page.fill("#name", "preset")
    page.click("#save")
    note(page, "save").to_have_text("There is a voice named “preset” already. Choose another name.")
    page.once("dialog", lambda question: question.accept())
    page.click("#delete")
    note(page, "voice").to_have_text("Deleted the voice “me #1”.")
    assert tts.voices.saved.list() == []


def test_saving_as_default_asks_first(page, tts):
    choose(page)
    page.fill("#name", "default")
    questions = []
    page.once("dialog", lambda question: questions.append(question.message) or question.dismiss())
    page.click("#save")
    assert "would all speak in this voice" in questions[0]
    assert page.inner_text("#save-note") == "" and tts.voices.saved.list() == []
    page.once("dialog", lambda question: question.accept())
    page.click("#save")
    note(page, "save").to_contain_text("Saved")
    assert tts.voices.saved.list() == ["default"]


def test_a_new_take_replaces_the_file_and_keeps_the_transcript(page, tts, listener, monkeypatch):
    choose(page)
    page.fill("#transcript", TRANSCRIPT)
    page.fill("#name", "take")
    record(page, 5)
    expect(page.locator("#save")).to_be_disabled()
    expect(page.locator("#speak")).to_be_disabled()
    takes, clone = [], tts.clone
    monkeypatch.setattr(
        tts, "clone", lambda audio, *rest, **options: takes.append(audio) or clone(audio, *rest, **options)
    )
    page.click("#record")
    page.click("#save")
    note(page, "save").to_contain_text("Saved")
    note(page, "transcript").to_contain_text("the new recording")
    assert tts.voices.get("take").transcript == TRANSCRIPT
    assert takes[-1].startswith(b"\x1a\x45\xdf\xa3")  # WebM, where the file was FLAC
    heard = listener.transcribe(*decoded(takes[-1])[:2])
    assert len(set(heard.lower().split()) & set(TRANSCRIPT.lower().split())) >= 4, heard


def test_a_file_is_judged_at_once_and_read_anew_when_chosen_again(page, tmp_path):
    page.screenshot(path=(picture := tmp_path / "picture.png"))
    page.set_input_files("#upload", picture)
    note(page, "recording").to_contain_text("cannot be used")
    expect(page.locator("#voice")).to_have_value("preset")
    samples, rate = soundfile.read(DEFAULT_VOICE_AUDIO)
    soundfile.write(path := tmp_path / "me.wav", np.resize(samples, 40 * rate), rate)
    page.set_input_files("#upload", path)
    note(page, "recording").to_contain_text("too long")
    soundfile.write(path, samples, rate)
    choose(page, path)
    path.unlink()
    page.set_input_files("#upload", picture)
    note(page, "recording").to_contain_text("cannot be used")
    assert len(spoken(page))
    expect(page.locator("#voice option:checked")).to_have_text("Your recording")
    expect(page.locator("#stop")).to_be_disabled()
    note(page, "recording").to_contain_text("cannot be used")  # the end of speech clears no other card's note


def test_a_reload_loses_nothing(page):
    choose(page)
    typed = {"#instruction": "Slowly", "#speed": "2", "#transcript": TRANSCRIPT, "#name": "me"}
    for field, value in typed.items():
        page.fill(field, value)
    before = spoken(page, "Go.")
    page.reload()
    expect(page.locator("#voice option:checked")).to_have_text("Your recording")
    assert {field: page.input_value(field) for field in typed} == typed
    assert np.array_equal(downloaded(page), before)
    page.click("#speak")
    assert_same_speech(downloaded(page).tobytes(), before / 32768)
    page.click("#discard")
    expect(page.locator("#voice")).to_have_value("preset")


def test_the_listing_recovers_and_follows_the_server(page, server, tts):
    page.route(f"**{VOICES}", lambda route: route.abort())
    page.reload()
    note(page, "voice").to_contain_text("cannot be reached")
    server.upload("brief")
    page.unroute(f"**{VOICES}")
    note(page, "voice").to_be_empty()
    page.select_option("#voice", "brief")
    tts.voices.remove("brief")
    page.click("#speak")
    note(page, "voice").to_have_text("“brief” is no longer on the server. Choose another voice.")
    page.select_option("#voice", "preset")
    expect(page.locator("#voice option")).to_have_count(1)


def test_keys_are_explained_and_names_and_errors_stay_text(browser, tts):
    name = "<b id=injected>x</b>"
    settings = {"api_key": "sesame", "open_listings": True, "aliases": {name: name}, "max_upload_mb": 0.01}
    with serving(tts, **settings) as server, opened(browser, server.url) as page:
        page.select_option("#voice", name)
        page.click("#speak")
        note(page, "speak").to_contain_text("Enter the API key")
        for key, told in [("“sesame”", "the character [“]"), ("barley", "refused this key")]:
            page.fill("#key", key)
            page.press("#key", "Enter")
            note(page, "key").to_contain_text(told)
        page.fill("#key", " sesame ")
        page.press("#key", "Enter")
        expect(page.locator("#key-form")).to_be_hidden()
        note(page, "speak").to_be_empty()
        page.reload()
        page.click("#speak")
        note(page, "voice").to_contain_text(f"no voice named {name!r}")
        assert page.locator("#injected").count() == 0
        page.set_input_files("#upload", DEFAULT_VOICE_AUDIO)
        note(page, "recording").to_contain_text("too large")


def test_chinese_labels_and_a_refused_microphone(browser, server):
    with opened(browser, server.url, locale="zh-CN", permissions=[]) as page:
        page.get_by_role("button", name="录音").click()
        note(page, "recording").to_contain_text("麦克风被禁用")
        assert page.get_attribute("html", "lang") == "zh-Hans"
        labels = page.locator("[data-say], #record, #save").all_text_contents()
        assert len(labels) > 20 and all(re.search("[一-鿿]", label) for label in labels)


def test_the_demo_is_understood_and_a_frozen_or_lost_server_is_named(browser, listener, tmp_path):
    text = "Thank you for your call. Your train leaves from platform seven in twelve minutes."
    with serve_command(tmp_path / "log", "--model", "demo") as (process, url), opened(browser, url) as page:
        page.fill("#text", "Hello, zebra.")
        note(page, "text").to_have_text(re.compile("garble these: zebra$"))
        samples = spoken(page, text)
        note(page, "text").to_be_empty()
        heard = listener.transcribe((samples / 32768).astype("float32"), 24000)
        assert error_rate_by_digit([score(text, heard)]) <= 0.15, heard
        process.send_signal(signal.SIGSTOP)
        page.click("#speak")
        note(page, "speak").to_contain_text("stopped answering")
        process.kill()
        process.wait()
        page.click("#speak")
        note(page, "speak").to_contain_text("cannot be reached")
        assert np.array_equal(downloaded(page), samples)
