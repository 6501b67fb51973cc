"""Each of these starts vLLM at least once, most of them in a program of their own."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import uuid
from contextlib import suppress

import httpx
import psutil
import pytest

from cosyvoice import CosyVoice2, EngineError
from cosyvoice.llm import llm_vllm
from tests.support.isolation import isolated
from tests.support.lm import check_expected_tokens, generate
from tests.support.speech import wait_until
from tests.vllm_engine.test_engine import engine_core

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(1200)]

HEADER = """
import os, sys
from cosyvoice import CosyVoice2
def load(**options): return CosyVoice2(os.environ["MODEL"], use_vllm=True, device="cpu", **options)
def say(tts): print("samples", len(tts.speak("Hi.").samples), flush=True)
"""
SAID = "samples 57600\n"


class Programs:
    """Runs scripts, and finds every process that they started, even orphans, by a variable that all inherit."""

    def __init__(self, folder, model):
        self.folder, self.mark = folder, uuid.uuid4().hex
        self.environment = os.environ | {"MODEL": str(model), "TEST_MARK": self.mark, "SPT_NOENV": "1"}

    def write(self, body):
        (self.folder / "program.py").write_text(HEADER + textwrap.dedent(body))
        return [sys.executable, str(self.folder / "program.py")]

    def start(self, command, environment=None):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            command, env=environment or self.environment, cwd=self.folder, start_new_session=True, **pipes
        )

    def run(self, body):
        process = self.start(self.write(body))
        output = process.communicate()[0]
        assert process.returncode == 0
        wait_until(lambda: not self.alive(), 10)
        return output

    def alive(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                found += [process] if process.environ().get("TEST_MARK") == self.mark else []
        return found


@pytest.fixture
def programs(tmp_path, endless_model):
    programs = Programs(tmp_path, endless_model)
    yield programs
    for process in programs.alive():
        process.kill()


def install_plugin(folder, group, code):
    """Make a vLLM plugin visible to processes that have `folder` on their path."""
    (folder / "test_plugin.py").write_text(textwrap.dedent(code))
    metadata = folder / "test_plugin-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: test-plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[{group}]\ntest = test_plugin:register\n")


def test_no_main_guard_two_instances_a_running_loop_and_a_normal_exit(programs):
    body = """
        import asyncio
        print("once")
        async def second(): return load()
        both = [load(), asyncio.run(second())]
        for tts in both: say(tts)
        next(open_stream := both[0].stream("This goes on for a good while."))
    """
    assert programs.run(body) == "once\n" + 2 * SAID


def test_under_a_daemonic_parent(programs):
    body = """
        import multiprocessing
        def work(): say(load())
        if __name__ == "__main__":
            process = multiprocessing.get_context("spawn").Process(target=work, daemon=True)
            process.start(); process.join(); sys.exit(process.exitcode)
    """
    assert programs.run(body) == SAID


def test_in_jupyter(programs):
    body = f"""
        import nbclient, nbformat
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell({HEADER + "tts = load(); say(tts)"!r})])
        for output in nbclient.execute(notebook, timeout=600).cells[0].outputs:
            print(output.text if output.get("name") == "stdout" else "", end="")
    """
    assert programs.run(body) == SAID


def test_with_two_uvicorn_workers(programs):
    programs.write("""
        from contextlib import asynccontextmanager
        from fastapi import FastAPI
        @asynccontextmanager
        async def life(app):
            with load() as app.state.tts: yield
        app = FastAPI(lifespan=life)
        @app.get("/")
        async def speak(): return [os.getpid(), sum([len(c.samples) async for c in app.state.tts.astream("A.")])]
    """)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--workers", "2", "--port", str(port), "--timeout-worker-healthcheck", "300", "--no-access-log"]
    server, answers = programs.start([sys.executable, "-m", "uvicorn", "program:app", *flags]), {}

    def both_answered():
        with suppress(httpx.TransportError):
            answers.update([httpx.get(f"http://127.0.0.1:{port}/", timeout=60, trust_env=False).json()])
        return len(answers) == 2

    wait_until(both_answered, 400)
    server.terminate()
    assert set(answers.values()) == {40 * 960}
    wait_until(lambda: not programs.alive())


@pytest.mark.parametrize("when", ["serving", "starting"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"])
def test_a_signal_to_the_parent_leaves_no_process(programs, number, when):
    process = programs.start(programs.write("tts = load(); say(tts); list(tts.stream(sys.stdin))"))
    if when == "serving":
        assert process.stdout.readline() == SAID
    wait_until(
        lambda: any("spawn_main" in " ".join(p.cmdline()) or "EngineCore" in p.name() for p in programs.alive()), 300
    )
    if number == signal.SIGINT:
        os.killpg(process.pid, number)  # as a terminal does
    else:
        process.kill()
    process.wait(60)
    wait_until(lambda: not programs.alive())


def test_closing_and_collecting_return_memory_threads_and_processes(programs):
    body = """
        import gc, json, threading, time, psutil
        def ours(): return [t.name for t in threading.enumerate() if t.name not in ("MainThread", "tqdm_monitor")]
        for ending in ("close", "collect", "close"):
            tts = load(); tts.speak("Hi.")
            if ending == "close": tts.close()
            del tts; gc.collect()
            deadline = time.monotonic() + 60
            while ours() and time.monotonic() < deadline: time.sleep(0.1)
            children = [c for c in psutil.Process().children(True) if "resource_tracker" not in " ".join(c.cmdline())]
            print(json.dumps([ours(), len(children), psutil.Process().memory_info().rss]))
    """
    cycles = [json.loads(line) for line in programs.run(body).splitlines()]
    assert [cycle[:2] for cycle in cycles] == [[[], 0]] * 3
    assert cycles[2][2] - cycles[0][2] < 30e6


def test_a_frozen_engine_times_out_and_restarts_a_bounded_number_of_times(endless_model, monkeypatch):
    monkeypatch.setattr(llm_vllm, "MAX_RESTARTS", 1)
    with CosyVoice2(endless_model, use_vllm=True, device="cpu", stall_timeout_s=5) as tts:
        engine_core(tts).suspend()
        with pytest.raises(EngineError, match="nothing for 5 s"):
            generate(tts, "Hi.")
        assert len(generate(tts, "Hi.").tokens) == 60  # the wait for the restart is no stall
        engine_core(tts).kill()
        wait_until(lambda: not tts.status().ready)
        with pytest.raises(EngineError, match="stays down"):
            generate(tts, "Hi.")
        assert not tts.status().alive


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_dropped_head_bias_is_caught_even_after_a_pass(small_model, tmp_path, monkeypatch, dtype):
    CosyVoice2(small_model, use_vllm=True, device="cpu", lm_dtype=dtype).close()
    code = """
        def register():
            from vllm.model_executor.layers.logits_processor import LogitsProcessor
            forward = LogitsProcessor.forward
            LogitsProcessor.forward = lambda self, head, hidden, bias=None: forward(self, head, hidden)
    """
    install_plugin(tmp_path, "vllm.general_plugins", code)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(EngineError, match=r"vLLM 0\.\d+.* with torch 2\..* log-probabilities are off"):
        CosyVoice2(small_model, use_vllm=True, device="cpu", lm_dtype=dtype)


def test_compiled_as_on_a_gpu_it_gives_the_reference_tokens(small_model, stages, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    with CosyVoice2(small_model, use_vllm=True, device="cpu", vllm_options={"enforce_eager": False}) as tts:
        check_expected_tokens(tts, stages)
    assert any(path.is_file() for path in (tmp_path / "torch_compile_cache").rglob("*"))


@pytest.mark.parametrize("executor", ["mp", "ray"])
def test_tensor_parallel_workers_know_the_model(programs, small_model, tts, executor):
    # vLLM's CPU platform refuses Ray; this one asks Ray for logical GPUs.
    code = """
        def register(): return "test_plugin.RayCpuPlatform"
        def __getattr__(name):
            if name != "RayCpuPlatform": raise AttributeError(name)
            from vllm.platforms.cpu import CpuPlatform
            globals()[name] = type(name, (CpuPlatform,), {"ray_device_key": "GPU"})
            return globals()[name]
    """
    if executor == "ray":
        install_plugin(programs.folder, "vllm.platform_plugins", code)
    command = programs.write(f"""
        from tests.support.lm import generate
        if {executor == "ray"}:
            import ray
            cluster = ray.init(num_cpus=4, num_gpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
            os.environ["RAY_ADDRESS"] = cluster.address_info["gcs_address"]
        with load(vllm_options={{"tensor_parallel_size": 2, "distributed_executor_backend": {executor!r}}}) as tts:
            print("tokens", generate(tts, "Thanks a lot then.").tokens)
    """)  # noqa: E501
    paths = os.pathsep.join([str(programs.folder), os.getcwd()])
    environment = programs.environment | {"MODEL": str(small_model), "PYTHONPATH": paths}
    output = programs.start(*isolated(command, environment, programs.folder / "home")).communicate()[0]
    assert f"tokens {generate(tts, 'Thanks a lot then.').tokens}\n" in output
