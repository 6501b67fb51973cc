"""A program written against any release keeps working. Each file here was printed by its release: never edit one."""

import inspect
import json

import pytest

import cosyvoice
from cosyvoice import CosyVoice2
from tests.conftest import DATA
from tests.support.surface import surface

RELEASES = sorted(DATA.glob("released-*.json"))
# Parameters that were changed on purpose, and what each became. CHANGELOG.md gives the upgrade step.
CHANGED = {("fp16", "False"): "'auto'", ("torch_compile", "False"): None, ("max_requests", "128"): "None"}

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")


@pytest.fixture(scope="module")
def today(demo):
    return surface(demo)


def accepts_every_call(now, then):
    positional = [one for one in then if one[1] == "POSITIONAL_OR_KEYWORD"]
    added = [one for one in now if one not in then]
    optional = all(default != "required" or kind.startswith("VAR_") for _, kind, default in added)
    return now[: len(positional)] == positional and all(one in now for one in then) and optional


def with_changes(parameters):
    changed = [[name, kind, CHANGED.get((name, default), default)] for name, kind, default in parameters]
    return [one for one in changed if one[2] is not None]


def test_each_change_is_in_the_changelog():
    changelog = (DATA.parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")
    assert [name for name, _ in CHANGED if f"`{name}" not in changelog] == []


def test_what_counts_as_a_break():
    text, speed = ["text", "POSITIONAL_OR_KEYWORD", "required"], ["speed", "POSITIONAL_OR_KEYWORD", "1"]
    assert accepts_every_call([text, speed, ["seed", "KEYWORD_ONLY", "None"]], [text, speed])
    for broken in (
        [text],
        [speed, text],
        [text, [*speed[:2], "2"]],
        [text, speed, ["seed", "KEYWORD_ONLY", "required"]],
    ):
        assert not accepts_every_call(broken, [text, speed])
    assert RELEASES


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_names_signatures_flags_and_routes_remain(today, release):
    released = json.loads(release.read_text())
    assert released["names"].keys() - today["names"].keys() == set()
    for name, then in released["names"].items():
        now = today["names"][name]
        assert set(then.get("bases", ())) <= set(now.get("bases", ())), name
        assert accepts_every_call(now.get("parameters", []), with_changes(then.get("parameters", []))), name
    for part in ("flags", "server"):
        assert set(released[part]) - set(today[part]) == set()


def test_every_public_call_explains_its_arguments(demo):
    """A call may refer to another's docstring, and so to that one's arguments."""
    calls = {name: getattr(cosyvoice, name) for name in cosyvoice.__all__}
    for holder in (demo, demo.voices, demo.voices.saved, demo.frontend, demo.voices.get("default"), demo.speak("")):
        members = (name for name in dir(holder) if not name.startswith("_"))
        calls |= {f"{type(holder).__name__}.{n}": m for n in members if inspect.ismethod(m := getattr(holder, n))}
    assert [name for name, call in calls.items() if not call.__doc__] == []
    for call in (
        CosyVoice2.__init__,
        demo.speak,
        demo.stream,
        demo.clone,
        demo.inference_zero_shot,
        cosyvoice.download,
    ):
        assert [name for name in inspect.signature(call).parameters if name not in f"self {call.__doc__}"] == []
