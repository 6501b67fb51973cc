"""The page, in headless Chromium, whose microphone hears a real recording, and in Firefox, whose hears a tone."""

import re
import shutil
import signal
from contextlib import aclosing, contextmanager
from dataclasses import replace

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
# Playwright turns off updates and reports. These stop the rest: with no names and no proxy, only loopback is left.
PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "dom.push.connection.enabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "browser.region.network.url": "",
    "toolkit.telemetry.enabled": False,
    "media.navigator.streams.fake": True,
    "media.navigator.permission.disabled": True,
    "media.cubeb.force_mock_context": True,  # without a sound card, its clock would stand still
}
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


def only_in_chromium(test):
    return pytest.mark.parametrize("browser", ["chromium"], indirect=True, scope="module")(test)


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request, tmp_path_factory):
    name = request.param
    if not (program := next(filter(None, map(shutil.which, [f"{name}-esr", f"{name}-browser", name])), None)):
        pytest.skip(f"{name} is not on PATH")
    if name == "firefox":  # that channel drives an unpatched Firefox, by WebDriver BiDi
        options = {"channel": "moz-firefox", "firefox_user_prefs": PREFERENCES}
    else:
        speech = tmp_path_factory.mktemp("microphone") / "speech.wav"
        soundfile.write(speech, *soundfile.read(DEFAULT_VOICE_AUDIO))
        options = {"args": [*FLAGS, f"--use-file-for-fake-audio-capture={speech}"]}
    options["downloads_path"] = tmp_path_factory.mktemp("downloads")
    expect.set_options(timeout=1000 * PATIENCE)
    with playwright.sync_playwright() as driver, driver[name].launch(executable_path=program, **options) as browser:
        browser.downloads = options["downloads_path"]
        yield browser


@pytest.fixture(scope="module")
def listener():
    return Judge("openai/whisper-base", "en")


@contextmanager
def opened(browser, url, **options):
    permissions = ["microphone"] if browser.browser_type.name == "chromium" else []
    with browser.new_context(**{"permissions": permissions, "locale": "en-GB", **options}) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(1000 * PATIENCE)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: re.search("Content.Security.Policy", line.text) and faults.append(line.text))
        page.on("request", lambda request: url in request.url or faults.append(request.url))
        page.add_init_script(NOTE_SCHEDULED_SOUND)
        page.goto(url)
        yield page
        assert not faults


@pytest.fixture
def finish_reason(tts, monkeypatch):
    """What each segment is said to end in. These weights never stop by themselves, so it would always be "length"."""
    told, astream = {"now": "stop"}, tts.astream

    async def relabelled(*arguments, **options):
        async with aclosing(astream(*arguments, **options)) as chunks:
            async for chunk in chunks:
                segments = tuple(replace(one, finish_reason=told["now"]) for one in chunk.segments)
                yield replace(chunk, segments=segments)

    monkeypatch.setattr(tts, "astream", relabelled)
    return told


@pytest.fixture
def page(browser, server, finish_reason):
    with opened(browser, server.url, viewport=PHONE) as page:
        expect(page.locator("#voice")).to_have_value("preset")
        yield page


@pytest.fixture
def recordings(tmp_path):
    samples, rate = soundfile.read(DEFAULT_VOICE_AUDIO)
    sounds = {"other": samples[::-1], "silent": 0 * samples, "short": samples[: rate // 10]}
    for name, sound in (sounds | {"long": np.resize(samples, 40 * rate)}).items():
        soundfile.write(tmp_path / f"{name}.wav", sound, rate)
    (tmp_path / "text.mp3").write_text("This is not sound.")
    return {path.stem: path for path in tmp_path.iterdir()}


def note(page, place):
    return expect(page.locator(f"#{place}-note"))


def fill(page, field, value):
    page.fill(field, "")  # in Firefox, Playwright would add to a number that is there
    page.fill(field, value)


def downloaded(page, name="speech.wav"):
    if (browser := page.context.browser).browser_type.name == "firefox":  # which sends no event for a blob
        page.click("#download[href]")
        path = browser.downloads / name
        wait_for(lambda: [*browser.downloads.iterdir()] == [path] and path.stat().st_size)
    else:
        with page.expect_download() as download:
            page.click("#download[href]")
        assert download.value.suggested_filename == name
        path = download.value.path()
    samples, rate = soundfile.read(path, dtype="int16")
    path.unlink()
    assert rate == 24000
    return samples


def spoken(page, text="Hi."):
    page.fill("#text", text)
    fill(page, "#seed", "1")
    page.click("#speak")
    return downloaded(page)


def choose(page, path=DEFAULT_VOICE_AUDIO):
    page.set_input_files("#upload", path)
    note(page, "recording").to_contain_text(f"Using “{path.name}”")


def save(page, name):
    page.fill("#name", name)
    page.click("#save")
    note(page, "save").to_have_text(f"Saved the voice “{name}”.")


def record(page, seconds):
    page.click("#record")
    expect(page.locator("#timer")).to_have_text(re.compile(rf"^([{seconds}-9]|\d\d) s of 29"))


def test_speech_is_played_drawn_timed_and_downloaded(page, tts):
    assert page.locator("#waveform").evaluate(PAINTED_PIXELS) == 0
    page.fill("#instruction", "Slowly")
    fill(page, "#speed", "1.5")
    page.fill("#text", "Hi.")
    page.click("#speak")
    samples = downloaded(page)
    seed = int(page.inner_text("#seed-used"))
    assert_same_speech(samples.tobytes(), streamed(tts, instruction="Slowly", speed=1.5, seed=seed))
    assert sum(sound["samples"] for sound in page.evaluate("scheduled")) == len(samples)
    assert int(page.inner_text("#first-audio").removesuffix(" ms")) > 0
    expect(page.locator("#stop")).to_be_disabled()  # it has played to its end
    assert page.locator("#waveform").evaluate(PAINTED_PIXELS) > 1000
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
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


def test_a_new_take_replaces_the_file_and_may_take_over_its_words(browser, page, tts, request, monkeypatch):
    choose(page)
    page.fill("#transcript", TRANSCRIPT)
    record(page, 5)
    expect(page.locator("#save")).to_be_disabled()
    expect(page.locator("#speak")).to_be_disabled()
    takes, clone = [], tts.clone
    monkeypatch.setattr(
        tts, "clone", lambda audio, *rest, **options: takes.append(audio) or clone(audio, *rest, **options)
    )
    page.click("#record")
    note(page, "transcript").to_have_text(f"The earlier recording said: {TRANSCRIPT}")
    page.click("#restore")
    save(page, "take")
    assert tts.voices.get("take").transcript == TRANSCRIPT
    samples, rate, codec = decoded(takes[-1])
    assert codec == "opus" and len(samples) / rate > 4  # where the file was FLAC
    if browser.browser_type.name == "firefox":
        assert takes[-1].startswith(b"OggS")
        return
    heard = request.getfixturevalue("listener").transcribe(samples, rate)
    assert len(set(heard.lower().split()) & set(TRANSCRIPT.lower().split())) >= 4, heard


def test_a_file_is_judged_at_once_and_read_anew_when_chosen_again(page, tmp_path):
    (picture := tmp_path / "picture.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(1000))
    page.set_input_files("#upload", picture)
    note(page, "recording").to_contain_text("not a recording")
    expect(page.locator("#voice")).to_have_value("preset")
    samples, rate = soundfile.read(DEFAULT_VOICE_AUDIO)
    soundfile.write(path := tmp_path / "me.wav", np.resize(samples, 40 * rate), rate)
    page.set_input_files("#upload", path)
    note(page, "recording").to_contain_text("too long")
    soundfile.write(path, samples, rate)
    choose(page, path)
    path.unlink()
    page.set_input_files("#upload", picture)
    note(page, "recording").to_contain_text("not a recording")
    assert len(spoken(page))
    expect(page.locator("#voice option:checked")).to_have_text("Your recording")
    expect(page.locator("#stop")).to_be_disabled()
    note(page, "recording").to_contain_text("not a recording")  # the end of speech clears no other card's note


def test_a_reload_loses_nothing(page):
    choose(page)
    typed = {"#instruction": "Slowly", "#speed": "2", "#transcript": TRANSCRIPT, "#name": "me"}
    for field, value in typed.items():
        fill(page, field, value)
    before = spoken(page, "Go.")
    page.reload()
    expect(page.locator("#voice option:checked")).to_have_text("Your recording")
    assert {field: page.input_value(field) for field in typed} == typed
    assert np.array_equal(downloaded(page), before)
    page.click("#speak")
    assert_same_speech(downloaded(page).tobytes(), before / 32768)
    page.click("#discard")
    expect(page.locator("#voice")).to_have_value("preset")


def test_words_are_saved_only_with_the_recording_that_they_were_typed_for(page, tts, recordings):
    page.fill("#transcript", TRANSCRIPT)  # as someone does who will read them out
    choose(page)
    save(page, "own")
    for index, between in enumerate([lambda: page.click("#discard"), page.reload, lambda: None]):
        choose(page)
        page.fill("#transcript", TRANSCRIPT)
        between()
        choose(page, recordings["other"])
        save(page, f"other {index}")
    words = {name: tts.voices.get(name).transcript for name in tts.voices.saved.list()}
    assert words == {"own": TRANSCRIPT, "other 0": None, "other 1": None, "other 2": None}


def test_a_tab_keeps_its_own_fields_and_lends_no_words_to_anothers_recording(page, tts, recordings):
    with page.context.new_page() as other:
        other.goto(page.url)
        page.fill("#text", "Typed in the first.")
        choose(page)
        page.fill("#transcript", TRANSCRIPT)
        fill(other, "#speed", "2")
        choose(other, recordings["other"])
    page.reload()
    note(page, "recording").to_contain_text("other.wav")
    assert [page.input_value(field) for field in ("#text", "#speed", "#transcript")] == ["Typed in the first.", "1", ""]
    with page.context.new_page() as later:
        later.goto(page.url)
        assert [later.input_value(field) for field in ("#text", "#speed")] == ["Typed in the first.", "2"]


def test_a_file_that_cannot_be_checked_replaces_nothing_until_it_has_been(page, recordings):
    choose(page)
    page.fill("#transcript", TRANSCRIPT)
    for name, verdict, words in [("text", "not a recording", TRANSCRIPT), ("other", "Using “other.wav”", "")]:
        page.route("**/v1/**", lambda route: route.abort())
        page.set_input_files("#upload", recordings[name])
        note(page, "recording").to_contain_text("not in use yet")
        note(page, "voice").to_contain_text("cannot be reached")
        assert page.input_value("#transcript") == TRANSCRIPT
        page.unroute("**/v1/**")
        note(page, "recording").to_contain_text(verdict)
        assert page.input_value("#transcript") == words


def test_words_for_a_file_that_is_then_refused_do_not_go_to_the_earlier_one(page, recordings):
    choose(page)
    page.route("**/v1/**", lambda route: route.abort())
    page.set_input_files("#upload", recordings["text"])
    note(page, "recording").to_contain_text("not in use yet")
    page.fill("#transcript", "Other words.")
    expect(page.locator("#save")).to_be_disabled()
    page.unroute("**/v1/**")
    note(page, "recording").to_contain_text("not a recording")
    assert page.input_value("#transcript") == ""


def test_a_file_that_is_chosen_before_the_key_is_checked_after_it(browser, tts, recordings):
    with serving(tts, api_key="sesame") as server, opened(browser, server.url) as page:
        page.set_input_files("#upload", recordings["text"])
        note(page, "recording").to_contain_text("not in use yet")
        expect(page.locator("#save")).to_be_disabled()
        page.fill("#key", "sesame")
        page.press("#key", "Enter")
        note(page, "recording").to_contain_text("not a recording")
        expect(page.locator("#text")).to_be_focused()


def test_speech_that_ran_into_the_length_limit_is_not_shown_as_whole(page, finish_reason):
    whole = spoken(page)
    finish_reason["now"] = "length"
    page.fill("#text", "Go on.")
    page.click("#speak")
    note(page, "result").to_contain_text("length limit")
    assert len(downloaded(page, "speech-incomplete.wav"))
    page.click("#previous")
    assert np.array_equal(downloaded(page), whole)


def test_a_keyboard_keeps_its_place(page, tts):
    def press(button, then=None, until=None):
        expect(page.locator(button)).to_be_enabled()
        page.press(button, "Enter")
        until()
        assert f"#{page.evaluate('document.activeElement.id')}" == (then or button)

    press("#record", until=lambda: expect(page.locator("#timer")).to_have_text(re.compile(r"^[1-9]")))
    page.keyboard.press("Enter")
    note(page, "recording").to_contain_text("Using")
    page.focus("#choose")
    choose(page)
    expect(page.locator("#choose")).to_be_focused()
    page.fill("#name", "me")
    press("#save", until=lambda: note(page, "save").to_contain_text("Saved"))
    page.once("dialog", lambda question: question.accept())
    press("#delete", until=lambda: note(page, "voice").to_contain_text("Deleted"))
    page.fill("#text", LONG_TEXT)
    press("#speak", until=lambda: None)
    press("#stop", until=lambda: expect(page.locator("#stop")).to_be_disabled())
    press("#discard", "#choose", until=lambda: expect(page.locator("#discard")).to_be_hidden())
    page.fill("#name", "nothing")
    page.press("#name", "Enter")  # with no recording, Save is disabled
    assert page.inner_text("#save-note") == ""


@pytest.mark.parametrize(
    ("locale", "causes"),
    [
        ("en-GB", ["is silent", "too short", "too long", "not a recording", "That name", "These words"]),
        ("zh-CN", ["没有声音", "太短", "太长", "无法识别", "这个名称", "与录音不符"]),
    ],
)
def test_causes_are_told_in_the_users_words(browser, server, recordings, locale, causes):
    def told(place, cause):
        note(page, place).to_contain_text(cause)
        foreign = "[a-z]{2}" if locale == "zh-CN" else "`|_|transcribe|prompt"
        assert not re.search(foreign, page.inner_text(f"#{place}-note"))

    with opened(browser, server.url, locale=locale) as page:
        for name, cause in zip(["silent", "short", "long", "text"], causes, strict=False):
            page.set_input_files("#upload", recordings[name])
            told("recording", cause)
        page.set_input_files("#upload", DEFAULT_VOICE_AUDIO)
        page.fill("#name", "a/b")
        page.click("#save")
        told("save", causes[4])
        page.fill("#name", "me")
        page.fill("#transcript", "x" * 4000)
        page.click("#save")
        told("transcript", causes[5])


def test_a_note_goes_when_it_is_no_longer_true(page):
    choose(page)
    page.select_option("#voice", "preset")
    note(page, "recording").to_be_empty()
    page.route("**/v1/**", lambda route: route.abort())
    page.click("#speak")
    note(page, "speak").to_contain_text("cannot be reached")
    page.unroute("**/v1/**")
    note(page, "speak").to_contain_text("answers again")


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
        note(page, "voice").to_contain_text(f"“{name}” is no longer on the server")
        assert page.locator("#injected").count() == 0
        page.set_input_files("#upload", DEFAULT_VOICE_AUDIO)
        note(page, "recording").to_contain_text("too large")


@only_in_chromium
def test_chinese_labels_and_a_refused_microphone(browser, server):
    with opened(browser, server.url, locale="zh-CN", permissions=[]) as page:
        page.get_by_role("button", name="录音").click()
        note(page, "recording").to_contain_text("麦克风被禁用")
        assert page.get_attribute("html", "lang") == "zh-Hans"
        labels = page.locator("[data-say], #record, #save").all_text_contents()
        assert len(labels) > 20 and all(re.search("[一-鿿]", label) for label in labels)


@only_in_chromium
def test_the_demo_is_understood_and_a_frozen_or_lost_server_is_named(browser, listener, tmp_path):
    text = "Thank you for your call. Your train leaves from platform seven in twelve minutes."
    with serve_command(tmp_path / "log", "--model", "demo") as (process, url), opened(browser, url) as page:
        page.fill("#text", 'Hello, <break time="1s"/> zebra.')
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
