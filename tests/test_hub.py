import hashlib
import importlib.util
import itertools
import random
import re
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

needs_modelscope = pytest.mark.skipif(
    not importlib.util.find_spec("modelscope_hub"), reason="needs the modelscope extra"
)
on_both_hubs = pytest.mark.parametrize(
    "name", ["huggingface", pytest.param("modelscope", marks=[needs_modelscope, pytest.mark.slow])]
)
NO_MODELSCOPE = "sys.modules['modelscope_hub'] = None"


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
    return output.strip()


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
    assert "%|" in errors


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
def test_a_killed_run_leaves_no_part_of_a_file_and_the_next_keeps_the_whole_ones(
    hub, start, run, tmp_path, name, folder
):
    hub.stall_after["llm.pt"] = 11 * MIB
    process = start(f"download(folder={folder}, hub={name!r})")
    while not (starts(hub, "llm.pt") and all(any(tmp_path.rglob(file)) for file in SMALL)):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    process.kill()
    process.wait()
    assert not list(tmp_path.rglob("llm.pt"))
    model_id = "iic/CosyVoice2-0.5B" if name == "modelscope" else PUBLISHED_MODEL
    path = run(f"download(folder={folder}, hub={name!r})" if folder else f"locate({model_id!r})")
    assert contents(tmp_path / path) == NEEDED
    assert starts(hub, "flow.pt") == [0]


def pointer_to(content):
    return b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize %d\n" % (
        hashlib.sha256(content).hexdigest().encode(),
        len(content),
    )


@pytest.mark.parametrize("expression", ["download(folder=Path('m'))", "locate(None)"])
def test_damaged_transfers_are_not_kept(hub, run, tmp_path, expression):
    hub.sent_instead = {name: bytes(len(NEEDED[name])) for name in ("cosyvoice2.yaml", "flow.pt")}
    assert "cosyvoice2.yaml, flow.pt did not arrive whole" in run(expression)
    hub.sent_instead.clear()
    assert contents(tmp_path / run(expression)) == NEEDED


@pytest.mark.parametrize("describes_the_weights", [True, False])
def test_a_mirrors_lfs_pointer_does_not_pass_for_the_weights(hub, run, tmp_path, describes_the_weights):
    served = hub.sent_instead if describes_the_weights else hub.models["huggingface", PUBLISHED_MODEL]
    served["llm.pt"] = pointer_to(NEEDED["llm.pt"])
    assert re.match(r"ModelError: Could not download", run("download(folder=Path('m'))"))
    assert not list(tmp_path.rglob("llm.pt"))


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return files


@on_both_hubs
def test_a_second_run_fetches_what_is_missing_or_a_pointer_to_it(hub, run, tmp_path, name):
    files = hub.models[name, "someone/tuned"]
    put(tmp_path / "m", files | {"flow.pt": pointer_to(files["flow.pt"]), "spk2info.pt": b"mine"})
    (tmp_path / "m/hift.pt").unlink()
    assert run(f"download('someone/tuned', Path('m'), {name!r})") == "m"
    assert sorted(hub.transfers()) == [("flow.pt", 0), ("hift.pt", 0)]
    assert contents(tmp_path / "m") == files | {"spk2info.pt": b"mine"}


@on_both_hubs
def test_a_fine_tuned_folder_is_completed_and_keeps_its_own_files(hub, start, tmp_path, name):
    """The hub's yaml would be read in place of the user's, and its voices would change the default one."""
    own = put(tmp_path / "m", {"llm.pt": b"mine", "flow.pt": pointer_to(b"mine"), "cosyvoice.yaml": b"mine"})
    hub.models[name, "someone/other"] = NEEDED | {"spk2info.pt": b"hub"}
    output, errors = start(f"download('someone/other', Path('m'), {name!r})").communicate(timeout=120)
    assert (output, "has its own flow.pt, llm.pt, cosyvoice.yaml" in errors) == ("m\n", True), errors
    assert contents(tmp_path / "m") == {file: NEEDED[file] for file in NEEDED if file != "cosyvoice2.yaml"} | own


def test_a_folder_that_holds_another_model_is_refused_and_left_alone(hub, run, tmp_path):
    before = put(tmp_path / "m", NEEDED | {"llm.pt": b"mine"})
    assert re.match("ModelError: m has its own llm.pt.*another folder", run("download(folder=Path('m'))"))
    assert (contents(tmp_path / "m"), hub.transfers()) == (before, [])


@pytest.mark.parametrize("commit", ["c0ffee00" * 5, "0ddba110" * 5])
def test_voices_saved_into_the_cache_outlive_a_further_download(hub, run, commit):
    path = Path(run("locate('someone/tuned')"))
    (path / "spk2info.pt").write_bytes(b"mine")
    (path / "hift.pt").unlink()
    hub.commit = commit
    assert contents(run("locate('someone/tuned')")) == hub.models["huggingface", "someone/tuned"] | {
        "spk2info.pt": b"mine"
    }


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


@on_both_hubs
def test_a_model_that_lacks_a_file_does_not_borrow_it_from_the_folder(hub, run, tmp_path, name):
    before = put(tmp_path / "m", NEEDED)
    del hub.models[name, "someone/tuned"]["llm.pt"]
    assert "lacks llm.pt" in run(f"download('someone/tuned', Path('m'), {name!r})")
    assert contents(tmp_path / "m") == before


@on_both_hubs
def test_a_refused_file_leaves_the_folder_as_it_was(hub, run, tmp_path, name):
    expression = f"download('someone/tuned', Path('m'), {name!r})"
    hub.statuses["hift.pt"] = itertools.repeat(403)
    assert "refused with status 403" in run(expression)
    assert [path.name for path in (tmp_path / "m").glob("[!.]*")] == []
    hub.statuses.clear()
    assert run(expression) == "m"
    assert contents(tmp_path / "m") == hub.models[name, "someone/tuned"]


def test_a_proxys_refusal_is_not_blamed_on_the_id(hub, run):
    hub.statuses["listing"] = itertools.repeat(403)
    message = run("download()")
    assert ("proxy" in message, "Check the id" in message) == (True, False)


@pytest.mark.parametrize(("first", "second"), [("someone/tuned", "someone/third"), ("someone/third", "someone/tuned")])
def test_two_generations_do_not_share_a_folder(hub, run, tmp_path, first, second):
    renamed = {name.replace("voice2", "voice3").replace("v2", "v3"): b"third" for name in NEEDED}
    hub.models["huggingface", "someone/third"] = renamed
    assert run(f"download({first!r}, Path('m'))") == "m"
    assert "cannot share it" in run(f"download({second!r}, Path('m'))")
    assert contents(tmp_path / "m") == hub.models["huggingface", first]


@pytest.mark.parametrize(("busy", "path"), [("listing", "/api/models/"), ("flow.pt", "/storage/.*flow.pt")])
def test_a_busy_hub_is_waited_for_as_long_as_it_asks(hub, run, busy, path):
    hub.statuses[busy] = iter([429])
    assert run("download(folder=Path('m'))") == "m"
    refusal, retry, *_ = (request.time for request in hub.requests if re.search(path, request.path))
    assert retry - refusal >= 2


@on_both_hubs
def test_an_unwritable_folder(run, tmp_path, name):
    (tmp_path / "file").touch()
    assert "writable folder" in run(f"download(folder=Path('file/m'), hub={name!r})")


def test_offline_mode_is_respected(hub, run):
    assert "Check the connection" in run("locate(None)", HF_HUB_OFFLINE="1")
    assert hub.requests == []


@pytest.mark.parametrize("expression", ["download(hub='modelscope')", "locate('iic/other')"])
def test_the_missing_extra_is_named(run, expression):
    assert "pip install '.[modelscope]'" in run(expression, NO_MODELSCOPE)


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
    with pytest.raises(ModelError, match=r"no model folder.*`cosyvoice download cosyvoice2`"):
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
