import importlib.util
import itertools
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest

from cosyvoice.checkpoint import hub as hub_module
from cosyvoice.errors import ModelError
from cosyvoice.models.registry import MANIFESTS
from tests.support import hub_calls
from tests.support.hub import ONLY_THE_STAND_IN, StandInHub
from tests.support.hub_calls import DEFAULT_FOLDER, PUBLISHED_MODEL, download, locate

MIB = 2**20
BACKBONE = [f"CosyVoice-BlankEN/{n}" for n in ("config.json", "vocab.json", "merges.txt", "tokenizer_config.json")]
SMALL = ["cosyvoice2.yaml", "flow.pt", "hift.pt", "speech_tokenizer_v2.onnx", "campplus.onnx", *BACKBONE]
# Longer than the 10 MiB that huggingface_hub writes at a time.
NEEDED = {name: name.encode() * 9 for name in SMALL} | {"llm.pt": random.Random(0).randbytes(12 * MIB)}
UNNEEDED = ["CosyVoice-BlankEN/model.safetensors", "speech_tokenizer_v2.batch.onnx", "flow.cache.pt", "README.md"]

needs_modelscope = pytest.mark.skipif(not importlib.util.find_spec("modelscope"), reason="modelscope is not installed")
on_both_hubs = pytest.mark.parametrize(
    "name", ["huggingface", pytest.param("modelscope", marks=[needs_modelscope, pytest.mark.slow])]
)
NO_MODELSCOPE = "sys.modules['modelscope'] = None"


@pytest.fixture
def hub():
    published = NEEDED | dict.fromkeys(UNNEEDED, b"unneeded")
    tuned = {name.replace("cosyvoice2", "cosyvoice"): data for name, data in NEEDED.items()} | {"spk2info.pt": b"hub"}
    older = {"cosyvoice.yaml": b"older", "llm.pt": b"older"}
    models = {("huggingface", PUBLISHED_MODEL): published, ("modelscope", "iic/CosyVoice2-0.5B"): published}
    for name in ("huggingface", "modelscope"):
        models |= {(name, "someone/tuned"): tuned, (name, "someone/older"): older}
    with StandInHub(models) as server:
        yield server


@pytest.fixture
def start(hub, tmp_path):
    """Start a process that prints the value of an expression, or its ModelError."""
    processes = []

    def start(expression, setup="", **variables):
        code = (
            f"{ONLY_THE_STAND_IN}\n{setup}\nfrom pathlib import Path\nfrom tests.support.hub_calls import *\n"
            f"try: print({expression})\nexcept ModelError as error: print('ModelError:', error)"
        )
        environment = hub.environment(tmp_path / "home") | {"PYTHONPATH": str(Path(__file__).parents[1])} | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, env=environment, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def run(start):
    return lambda *arguments, **variables: result_of(start(*arguments, **variables))


def result_of(process):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return output.splitlines()[-1]


def contents(folder):
    files = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def starts(hub, name):
    return [start for file, start in hub.transfers() if file == name]


@on_both_hubs
def test_only_the_needed_files_are_fetched_with_progress(hub, start, tmp_path, name):
    process = start(f"download(folder=DEFAULT_FOLDER, hub={name!r})", TQDM_POSITION="-1")
    output, errors = process.communicate(timeout=120)
    assert output.strip() == str(DEFAULT_FOLDER), errors
    assert contents(tmp_path / DEFAULT_FOLDER) == NEEDED
    assert sorted(hub.transfers()) == sorted((file, 0) for file in NEEDED)
    assert any("llm.pt" in line and "%|" in line for line in errors.splitlines())


@on_both_hubs
def test_the_hub_is_asked_for_the_model_and_nothing_else(hub, run, name):
    expression = f"download(hub={name!r}) and (dict(os.environ) == before, constants.HF_HUB_DISABLE_TELEMETRY)"
    assert run(expression, "from huggingface_hub import constants; before = dict(os.environ)") == "(True, False)"
    assert all("CosyVoice2-0.5B" in request.path for request in hub.requests)
    assert not any("torch" in request.headers["user-agent"] for request in hub.requests)


@on_both_hubs
def test_a_broken_transfer_is_resumed(hub, run, tmp_path, name):
    hub.drop_after["llm.pt"] = 11 * MIB
    assert run(f"download(folder=Path('m'), hub={name!r})") == "m"
    assert contents(tmp_path / "m") == NEEDED
    assert [start >= 10 * MIB for start in starts(hub, "llm.pt")] == [False, True]


@on_both_hubs
@pytest.mark.parametrize("folder", ["Path('m')", None])
def test_a_killed_run_is_resumed_by_the_next(hub, start, run, tmp_path, name, folder):
    hub.stall_after["llm.pt"] = 11 * MIB
    process = start(f"download(folder={folder}, hub={name!r})")
    while not any(path.stat().st_size >= 10 * MIB for path in tmp_path.rglob("llm.pt*")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    process.kill()
    process.wait()
    assert not list(tmp_path.rglob("llm.pt"))
    model_id = "iic/CosyVoice2-0.5B" if name == "modelscope" else PUBLISHED_MODEL
    path = run(f"download(folder={folder}, hub={name!r})" if folder else f"locate({model_id!r})")
    assert contents(tmp_path / path) == NEEDED
    assert [start >= 10 * MIB for start in starts(hub, "llm.pt")] == [False, True]


@pytest.mark.parametrize(
    ("kept", "ranges", "expected"),
    [("other", True, [1000, 0]), ("start", False, None), ("all", True, []), ("more", True, [0])],
)
def test_any_partial_file_ends_as_the_right_one(hub, run, tmp_path, kept, ranges, expected):
    whole = NEEDED["llm.pt"]
    partial = {"other": bytes(1000), "start": whole[:1000], "all": whole, "more": whole + b"x"}[kept]
    (tmp_path / "m").mkdir()
    (tmp_path / "m/llm.pt.incomplete").write_bytes(partial)
    hub.honours_ranges = ranges
    assert run("download(folder=Path('m'))") == "m"
    assert contents(tmp_path / "m") == NEEDED
    if ranges:
        assert starts(hub, "llm.pt") == expected


@pytest.mark.parametrize("file", ["flow.pt", "cosyvoice2.yaml"])
def test_a_damaged_transfer_is_not_kept(hub, run, tmp_path, file):
    hub.damaged.add(file)
    assert f"{file} arrived damaged" in run("download(folder=Path('m'))")
    assert not list(tmp_path.glob(f"m/{file}*"))


@on_both_hubs
def test_a_second_run_mends_files_and_loses_none(hub, run, tmp_path, name):
    expression = f"download('someone/tuned', Path('m'), {name!r})"
    run(expression)
    assert contents(tmp_path / "m") == (files := hub.models[name, "someone/tuned"])
    (tmp_path / "m/flow.pt").write_text("version https://git-lfs.github.com/spec/v1")
    (tmp_path / "m/spk2info.pt").write_text("mine")
    hub.requests.clear()
    run(expression)
    assert hub.transfers() == [("flow.pt", 0)]
    [spare] = (tmp_path / "m").glob("flow.pt.replaced-*")
    earlier = {"spk2info.pt": b"mine", spare.name: b"version https://git-lfs.github.com/spec/v1"}
    assert contents(tmp_path / "m") == files | earlier


def test_processes_share_one_download(hub, start):
    (path,) = {result_of(process) for process in [start("locate(None)") for _ in range(3)]}
    assert contents(path) == NEEDED
    assert len(hub.transfers()) == len(NEEDED)


@pytest.mark.parametrize(
    ("first", "later", "setup", "cache"),
    [
        (None, "iic/CosyVoice2-0.5B", "", "huggingface"),
        ("someone/tuned", "someone/tuned", "", "huggingface"),
        ("iic/CosyVoice2-0.5B", None, NO_MODELSCOPE, "huggingface"),
        pytest.param("iic/CosyVoice2-0.5B", None, "", "modelscope", marks=needs_modelscope),
    ],
)
def test_a_model_is_fetched_once_and_then_opened_offline(hub, run, tmp_path, first, later, setup, cache):
    path = run(f"locate({first!r})", setup)
    assert Path(path).is_relative_to(tmp_path / "home/.cache" / cache)
    assert contents(path)["llm.pt"] == NEEDED["llm.pt"]
    hub.requests.clear()
    assert run(f"locate({later!r})", setup) == path
    assert hub.requests == []


def test_the_cache_is_one_that_huggingface_hub_understands(run):
    path = run("download()")
    assert run(
        "h.hf_hub_download(PUBLISHED_MODEL, 'llm.pt', local_files_only=True)", "import huggingface_hub as h"
    ) == (f"{path}/llm.pt")
    assert run("h.scan_cache_dir().warnings", "import huggingface_hub as h") == "[]"


def test_a_token_is_sent(hub, run):
    run("download()", HF_TOKEN="made-up")
    assert {request.headers.get("authorization") for request in hub.requests} == {"Bearer made-up"}


@on_both_hubs
def test_an_unknown_id(run, name):
    assert "has no model someone/absent" in run(f"download('someone/absent', hub={name!r})")


@on_both_hubs
def test_another_architecture_is_refused_before_its_weights_are_fetched(hub, run, name):
    assert "not a complete CosyVoice2 model" in run(f"download('someone/older', hub={name!r})")
    assert hub.transfers() == []


def another_model(folder):
    """Put one in `folder`, and return its files."""
    files = {name: b"another " + name.encode() for name in NEEDED}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return files


@on_both_hubs
def test_a_model_that_lacks_a_file_does_not_borrow_it_from_the_folder(hub, run, tmp_path, name):
    before = another_model(tmp_path / "m")
    del hub.models[name, "someone/tuned"]["llm.pt"]
    assert "lacks llm.pt" in run(f"download('someone/tuned', Path('m'), {name!r})")
    assert contents(tmp_path / "m") == before


@on_both_hubs
def test_a_refused_file_is_named_and_the_folders_model_stays_whole(hub, run, tmp_path, name):
    before, expression = another_model(tmp_path / "m"), f"download('someone/tuned', Path('m'), {name!r})"
    hub.statuses["hift.pt"] = itertools.repeat(403)
    assert "refused hift.pt of someone/tuned with status 403" in run(expression)
    assert contents(tmp_path / "m").items() >= before.items()
    hub.statuses.clear()
    assert run(expression) == "m"
    after = contents(tmp_path / "m")
    spares = {file.partition(".replaced-")[0]: after.pop(file) for file in [*after] if ".replaced-" in file}
    assert (after, spares) == (hub.models[name, "someone/tuned"], before)  # the yaml of the other name went too
    assert starts(hub, "flow.pt") == [0]


@needs_modelscope
def test_a_client_that_hides_a_failed_file_is_found_out(hub, run, tmp_path):
    hiding = """
from modelscope.hub import snapshot_download as _
module = sys.modules['modelscope.hub.snapshot_download']
real = module.snapshot_download
module.snapshot_download = lambda id, allow_patterns, **rest: real(id, allow_patterns=allow_patterns[:-1], **rest)
"""
    before = another_model(tmp_path / "m")
    assert "campplus.onnx did not arrive" in run("download('someone/tuned', Path('m'), 'modelscope')", hiding)
    assert contents(tmp_path / "m").items() >= before.items()


@pytest.mark.parametrize(("first", "second"), [("someone/tuned", "someone/third"), ("someone/third", "someone/tuned")])
def test_two_generations_do_not_share_a_folder(hub, run, tmp_path, first, second):
    renamed = {name.replace("voice2", "voice3").replace("v2", "v3"): b"third" for name in NEEDED}
    hub.models["huggingface", "someone/third"] = renamed
    assert run(f"download({first!r}, Path('m'))") == "m"
    assert "cannot share it" in run(f"download({second!r}, Path('m'))")
    assert contents(tmp_path / "m") == hub.models["huggingface", first]


def test_a_mirror_that_ignores_ranges_and_always_breaks_off_is_given_up(hub, run):
    hub.honours_ranges, hub.always_drop_after["llm.pt"] = False, 11 * MIB
    assert "Could not download llm.pt" in run("download(folder=Path('m'))")
    assert len(starts(hub, "llm.pt")) == 5


def test_a_transfer_that_keeps_getting_further_is_not(hub, run, tmp_path):
    hub.always_drop_after["llm.pt"] = MIB
    assert run("download(folder=Path('m'))") == "m"
    assert contents(tmp_path / "m") == NEEDED


def test_a_busy_hub_is_tried_again_but_not_for_ever(hub, run):
    hub.statuses = {"listing": iter([503]), "flow.pt": iter([503, 429, 502])}
    assert run("download(folder=Path('m'))") == "m"
    hub.statuses = {"flow.pt": itertools.repeat(503)}
    assert "503" in run("download(folder=Path('n'))")


@on_both_hubs
def test_an_unwritable_folder(run, tmp_path, name):
    (tmp_path / "file").touch()
    assert "writable folder" in run(f"download(folder=Path('file/m'), hub={name!r})")


def test_offline_mode_is_respected(hub, run):
    assert "Check the connection" in run("locate(None)", HF_HUB_OFFLINE="1")
    assert hub.requests == []


@pytest.mark.parametrize("expression", ["download(hub='modelscope')", "locate('iic/other')"])
def test_the_missing_extra_is_named(run, expression):
    assert "pip install 'modelscope" in run(expression, NO_MODELSCOPE)


@pytest.fixture
def no_hubs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub_module, "_CLIENTS", {})


def test_local_folders_are_taken_as_they_are(no_hubs):
    for folder in (DEFAULT_FOLDER, Path(PUBLISHED_MODEL)):
        folder.mkdir(parents=True)
        assert locate(folder) == locate(str(folder)) == folder
    assert locate(None) == DEFAULT_FOLDER


@pytest.mark.parametrize(
    "model",
    [str(DEFAULT_FOLDER), Path(PUBLISHED_MODEL), "here/m", "./m", "../m", "/absent/m", "a/b/c", "m", r"C:\m", ""],
)
def test_a_missing_path_names_the_command(no_hubs, model):
    Path("here").mkdir()
    with pytest.raises(ModelError, match=r"no model folder.*`cosyvoice download`"):
        locate(model)


def test_other_mistakes(no_hubs):
    Path("llm.pt").touch()
    with pytest.raises(ModelError, match="is a file"):
        locate("llm.pt")
    with pytest.raises(ModelError, match="not a hub id"):
        download("../elsewhere")
    with pytest.raises(ModelError, match="Unknown hub"):
        download(hub="github")


def test_the_manifests_used_here_are_the_real_ones():
    assert hub_calls.MANIFESTS == MANIFESTS
