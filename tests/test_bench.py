import asyncio
import json
import math
import socket
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from cosyvoice import CosyVoice2
from cosyvoice.cli.bench import has_failures, is_held, most_that, summarise, table_header, table_row
from cosyvoice.cli.load import Library, Plan, Remote, Run, Trial, gaps, run_load
from cosyvoice.engine.status import Meters
from tests.server.support import LONG_TEXT, serving, streamed

SERVER_EXTRA = ["fastapi", "starlette", "uvicorn", "prometheus_client", "pydantic", "websockets", "ray"]


def command(name, *flags):
    """Run as if the server extra were not installed."""
    hide = f"import sys; sys.modules.update(dict.fromkeys({SERVER_EXTRA}))"
    program = f"{hide}; from cosyvoice.cli.main import main; sys.exit(main())"
    return subprocess.run([sys.executable, "-c", program, name, *map(str, flags)], capture_output=True, text=True)


@pytest.fixture(scope="module")
def tts(endless_model):
    with CosyVoice2(endless_model, flow_steps=1, max_requests=4) as tts:
        yield tts


def assert_stages_share_the_time(run):
    """One worker runs all three, and work from before the run is left out."""
    factors = run["stage_real_time_factor"]
    assert factors.keys() == {"lm", "flow", "vocoder"} and min(factors.values()) > 0
    assert sum(factors.values()) * run["audio_seconds"] <= run["seconds"]


def test_overlapping_work_counts_once(monkeypatch):
    now = SimpleNamespace(perf_counter=lambda: now.seconds, seconds=0)
    monkeypatch.setattr("cosyvoice.engine.status.time", now)
    clock = Meters()
    with clock.busy("lm"):
        now.seconds += 1
        with clock.busy("lm"), clock.busy("flow"):
            now.seconds += 2
        now.seconds += 4
        assert clock.busy_seconds()["lm"] == 7
    now.seconds += 8
    assert clock.busy_seconds() == {"lm": 7, "flow": 2, "vocoder": 0, "listener": 0}


def test_gaps():
    assert gaps([]) == gaps([(5, 1)]) == gaps([(5, 1), (5.5, 1), (7, 1)]) == []
    assert gaps([(1, 1), (2.5, 1), (3, 1), (6.5, 1)]) == [0.5, 2]


def test_figures():
    trials = [
        Trial([(0.1, 1), (0.5, 1)]),
        Trial([(0.2, 1), (3.0, 3)]),
        Trial([(0.6, 1)], hung_up=True),
        Trial([(0.3, 1), (9, 1)], "broken"),
        Trial([], "429"),
    ]
    busy = {"lm": 0.9, "flow": 2.25, "vocoder": 0.45}
    summary = summarise(Run(2, 4.5, trials, [size << 20 for size in (100, 300, 200)], busy))
    assert summary["first_audio_ms"] == pytest.approx({"mean": 300, "p50": 250, "p95": 555})
    assert summary["real_time_factor"]["mean"] == pytest.approx((0.25 + 0.75) / 2)
    assert summary["underruns"] == pytest.approx({"count": 1, "streams": 1, "seconds": 1.8})
    assert (summary["audio_seconds_per_second"], summary["completed"], summary["disconnected"]) == (2, 2, 1)
    assert summary["statuses"] == {"200": 3, "429": 1, "broken": 1}
    assert summary["memory_mib"] == {"start": 100, "peak": 300, "end": 200, "trend": [100, 300, 200]}
    assert has_failures(summary)
    assert table_row(summary).split()[:10] == ["2", "5", "300", "250", "555", "0.50", "1", "2.00", "300", "1"]
    assert table_row(summary).split()[10:13] == ["0.100", "0.250", "0.050"]


def test_a_run_without_audio_has_no_figures():
    summary = summarise(Run(1, 1, [Trial([], "429")], [], {"lm": 0.0}))
    assert summary["first_audio_ms"] is summary["real_time_factor"] is summary["memory_mib"] is None
    assert "-" in table_row(summary) and not has_failures(summary)


def test_the_library_without_the_server_extra(endless_model, tts):
    flags = ["--options", '{"flow_steps": 1}', "--streams", 1, 2, "--requests", 3, "--text", "Hi.", "--json"]
    result = command("bench", "--model", endless_model, *flags)
    assert result.returncode == 0, result.stderr
    runs = json.loads(result.stdout)["runs"]
    assert [(run["streams"], run["statuses"]) for run in runs] == [(1, {"200": 3}), (2, {"200": 3})]
    assert_stages_share_the_time(runs[1])
    assert runs[1]["audio_seconds"] == pytest.approx(3 * len(streamed(tts)) / 24000)


def test_one_shot_work_beside_the_streams(endless_model):
    flags = ["--options", '{"flow_steps": 1, "max_requests": 1}', "--beside", 2, "--text", "Hi."]
    assert "max_requests" in command("bench", "--model", endless_model, *flags).stderr  # it took the only place


def test_a_server_with_a_key(tts):
    with serving(tts, api_key="sesame") as server:
        flags = ["--url", server.url + "/v1", "--text", "Hi.", "--streams", 2]
        refused = command("bench", *flags)
        assert refused.returncode == 1 and "401" in refused.stderr
        header, row = command("bench", *flags, "--api-key", "sesame", "--requests", 2).stdout.splitlines()
        assert header == table_header() and row.endswith("200: 2")
        [run] = json.loads(command("bench", *flags, "--api-key", "sesame", "--seconds", 0.2, "--json").stdout)["runs"]
        assert server.metric("cosyvoice_requests_total", outcome="completed") == 1 + 2 + 1 + run["completed"]
        assert run["audio_seconds"] == pytest.approx(run["completed"] * len(streamed(tts)) / 24000)
        assert_stages_share_the_time(run)
        if sys.platform == "linux":
            assert run["memory_mib"]["end"] * 2**20 == pytest.approx(
                server.metric("process_resident_memory_bytes"), 0.2
            )


def test_clients_that_disconnect_really_hang_up(tts):
    with serving(tts) as server:
        run = run_load(Remote(server.url, None), Plan(2, [LONG_TEXT], 2, math.inf, disconnect=1))
        server.wait_until_idle()
        assert summarise(run)["disconnected"] == server.metric("cosyvoice_requests_total", outcome="cancelled") == 2


def target(stream):
    return SimpleNamespace(stream=stream, memory_bytes=lambda: None, busy_seconds=dict)


def test_streams_run_at_once_and_only_their_share_disconnects():
    everyone = asyncio.Barrier(8)

    async def stream(text, voice, seed):
        await everyone.wait()
        yield 1
        yield 1

    summary = summarise(run_load(target(stream), Plan(8, ["a"], 16, math.inf, disconnect=0.25)))
    assert (summary["disconnected"], summary["completed"]) == (4, 12)


def test_a_listener_asks_again_only_once_its_audio_has_played():
    asked = []

    async def stream(text, voice, seed):
        asked.append(time.perf_counter())
        yield 0.1
        yield 0.15

    run_load(target(stream), Plan(1, ["a"], 3, 2, listen=True))
    assert len(asked) == 3 and min(asked[1] - asked[0], asked[2] - asked[1]) > 0.24


@pytest.mark.parametrize(("most", "start"), [(0, 1), (1, 1), (7, 1), (7, 64), (300, 16), (10_000, 3)])
def test_the_search_ends_within_a_twentieth_below_the_most(most, start):
    tried = []
    found = most_that(lambda count: tried.append(count) or count <= most, start)
    assert min(most, 4096) / 1.05 <= found <= most and len(set(tried)) == len(tried) <= 14


def test_listeners_are_held_only_with_no_gap_no_refusal_and_no_long_wait():
    def held(*trials):
        return is_held(summarise(Run(1, 1, [Trial([(0.1, 1), (1, 1)]), *trials], [], {})), 500)

    assert held()
    assert not any(map(held, [Trial([(0.1, 1), (1.2, 1)]), Trial([], "429"), Trial([(0.9, 1)])]))


def test_the_search_from_the_command(endless_model):
    flags = ["--options", '{"flow_steps": 1, "max_requests": 1}', "--text", "H", "--seconds", 0.1, "--streams", 2]
    report = json.loads(
        command("bench", "--model", endless_model, *flags, "--search", "--first-audio-ms", 1, "--json").stdout
    )
    assert (report["listeners"], [run["streams"] for run in report["runs"]]) == (0, [2, 1])


def test_refusals_are_counted(tts):
    plan = Plan(1, ["Hi."], 1, math.inf)
    with serving(tts, max_connections=1) as server, server.session():
        assert summarise(run_load(Remote(server.url, None), plan))["statuses"] == {"429": 1}
    assert summarise(run_load(Library(tts), replace(plan, voices=["nobody"])))["statuses"] == {"400": 1}


def test_a_stream_that_is_cut_off_is_not_counted_as_complete(tts, monkeypatch):
    async def one_chunk(text, voice, **options):
        with closing(tts.stream(text)) as chunks:
            yield next(chunks)
        raise RuntimeError("lost")

    monkeypatch.setattr(tts, "astream", one_chunk)
    with serving(tts) as server:
        summary = summarise(run_load(Remote(server.url, None), Plan(1, ["Hi."], 1, math.inf)))
    assert (summary["statuses"], summary["completed"]) == ({"broken": 1}, 0)


def test_mistakes_get_a_message():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        for arguments, words in [
            (["bench", "--url", url], "unreachable"),
            (["bench", "--url", "localhost"], "not a server's URL"),
            (["bench", "--url", url, "--vllm"], "leave out"),
            (["bench", "--streams", 0], "from 1 to"),
            (["serve"], ".[server]"),
        ]:
            result = command(*arguments)
            assert result.returncode and words in result.stderr and "Traceback" not in result.stderr
