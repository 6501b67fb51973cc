"""What users have spoken or transcribed reaches no warning and no log, since both are kept and read by others."""

import logging

import pytest

from cosyvoice import CosyVoiceWarning, Difference
from cosyvoice.listener.listener import Listener, Verdict

SECRET = "zebra"
LATER = "2\n00:00:01,200 --> 00:00:03,000\nHello."


@pytest.fixture
def mishearing(monkeypatch):
    """In place of Whisper."""

    def check(_, clip, *__):
        yield
        return Verdict([Difference(SECRET, f"{SECRET}s")], clip, None)

    def choose_prompt(_, clip):
        yield
        return clip, f"One {SECRET} was heard here."

    monkeypatch.setattr(Listener, "load", lambda _: None)
    monkeypatch.setattr(Listener, "check", check)
    monkeypatch.setattr(Listener, "choose_prompt", choose_prompt)


def test_the_library_warns_without_quoting(endless, demo, prompt_wav, mishearing, caplog):
    caplog.set_level(logging.DEBUG, "cosyvoice")
    for cause, call in {
        "length limit": lambda: list(endless.stream(SECRET)),
        "still differs": lambda: demo.speak(f"Hello, {SECRET}.", verify=True, seed=0),
        "does not match": lambda: demo.clone(prompt_wav, f"{SECRET}s", transcribe=True),
        "too long": lambda: demo.clone(prompt_wav, f"{SECRET} " * 50),
    }.items():
        with pytest.warns(CosyVoiceWarning, match=cause) as caught:
            call()
        assert [one for one in caught if SECRET in str(one.message)] == []
    assert SECRET not in caplog.text


def test_the_command_warns_without_quoting(cli, tmp_path):
    (tmp_path / "film.srt").write_text(f"1\n00:00:01,000 --> 00:00:01,100\nYour {SECRET} is ready.\n\n{LATER}")
    status, output, errors = cli("say", "-f", "film.srt", "--seed", 0, model="demo")
    assert (status, "overruns" in errors, "not trained" in errors, SECRET in output + errors) == (0, True, True, False)
