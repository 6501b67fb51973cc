import io
import signal

import pytest
import soundfile

from cosyvoice.audio import encode
from cosyvoice.audio.decode import read_audio
from tests.support.signals import voice_like

VOICE = voice_like(4, 24000, 140)
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


def test_ctrl_c_while_ffmpeg_writes_is_raised_and_costs_no_bytes(monkeypatch):
    expected, write = encode.StreamEncoder("mulaw", 24000).encode(VOICE), encode._Outbox.write

    def interrupted(outbox, data):
        signal.raise_signal(signal.SIGINT)
        return write(outbox, data)

    monkeypatch.setattr(encode._Outbox, "write", interrupted)
    encoder = encode.StreamEncoder("mulaw", 24000)
    with pytest.raises(KeyboardInterrupt):
        encoder.encode(VOICE)
    assert encoder._bytes.take() == expected
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_while_ffmpeg_reads_is_raised():
    class Interrupted(io.BytesIO):
        def read(self, size=-1):
            if self.tell() > len(VOICE) and size > 0:
                signal.raise_signal(signal.SIGINT)
            return super().read(size)

    soundfile.write(wav := io.BytesIO(), VOICE, 24000, format="WAV")
    with pytest.raises(KeyboardInterrupt):
        read_audio(Interrupted(wav.getvalue()))
