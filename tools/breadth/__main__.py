"""Time every feature through every interface, on a small and a large input, each beside its floor or a peer.

    python -m tools.breadth --json now.json                   # the demo, and a small seeded CosyVoice3
    python -m tools.breadth --tree OLD --json old.json        # the `cosyvoice` package in another folder
    python -m tools.breadth --before old.json
    python -m tools.breadth MODEL --only load stream python --options '{"quantize": "int8"}'

A row that takes under 0.5 s is a median of three runs or more. An import, a load and a command are whole processes.
The engine's busy seconds add up stages that may overlap, and Whisper's `generate` pads every clip to 30 s, so a ratio
to either can be under 1. A seeded model must be `--endless`; it speaks noise, so `speak` tries twice and `verify` three
times. All runs on the CPU, with a cache and a voices folder of its own. It needs the `test` extra, and fetches Whisper.

Without `--only`, the slowest repeats are left out; `--only all` has them too. They are the formats through a command,
Whisper's features and the formats outside Python on any but the first model's small input, and Whisper's features on a
later model's large input.
"""

import argparse
import compileall
import json
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from itertools import product
from pathlib import Path

from tools.breadth import commands, library, remote
from tools.breadth.bench import Bench
from tools.breadth.inputs import SIZES
from tools.breadth.table import Row, Table
from tools.breadth.timing import Gap, NotOfferedError

FEATURES = tuple(library.ROWS)
INTERFACES: dict[str, Mapping[str, Callable[[Bench, str, str], Iterator[Gap]]]] = {
    "python": library.ROWS,
    "command": commands.ROWS,
    "http": remote.HTTP_ROWS,
    "websocket": remote.WEBSOCKET_ROWS,
}
SEEDED = "small3"
_SIZELESS = ("import", "load")
_LISTENING = ("transcribe", "verify", "words", "verify+words")


def chosen(only: list[str], is_first_model: bool) -> Iterator[tuple[str, str, str]]:
    """Each interface, feature and size to run."""
    kinds = ([name for name in kind if name in only] or [*kind] for kind in (INTERFACES, FEATURES, SIZES))
    interfaces, features, sizes = kinds
    for interface, feature in product(interfaces, features):
        needs_no_model = feature == "import" or (feature, interface) == ("formats", "python")
        if feature in INTERFACES[interface] and (is_first_model or not needs_no_model):
            for size in [""] if feature in _SIZELESS else sizes:
                if only or _is_usual(interface, feature, size, is_first_model):
                    yield interface, feature, size


def _is_usual(interface: str, feature: str, size: str, is_first_model: bool) -> bool:
    if feature not in (*_LISTENING, "formats"):
        return True
    if interface == "python":
        return is_first_model or size == "small"
    return is_first_model and size == "small" and (interface, feature) != ("command", "formats")


def use_tree(tree: Path) -> Path:
    """Have this process and its children import the package from there, and return its folder."""
    if not ((package := tree / "cosyvoice") / "__init__.py").is_file():
        raise SystemExit(f"{tree} holds no cosyvoice package.")
    compileall.compile_dir(package, quiet=1)  # as an install does; or each import would compile it
    sys.path.insert(0, str(tree))
    for name in [name for name in os.environ if name.startswith("COSYVOICE_")]:
        del os.environ[name]
    os.environ.update(PYTHONPATH=str(tree), PYTHONSAFEPATH="1", ORT_DISABLE_TELEMETRY="1")
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_DISABLE_TELEMETRY="1", TRANSFORMERS_VERBOSITY="error")
    import cosyvoice

    if Path(cosyvoice.__file__).parent != package:
        raise SystemExit(f"{cosyvoice.__file__} was imported in place of {package}.")
    warnings.simplefilter("ignore", cosyvoice.CosyVoiceWarning)  # seeded weights always run into the length limit
    return package


def measure(model: str, package: Path, args: argparse.Namespace, is_first: bool) -> Iterator[Row]:
    with ExitStack() as held:
        scratch, label = Path(held.enter_context(tempfile.TemporaryDirectory())), Path(model).name
        os.environ.update(COSYVOICE_CACHE=str(scratch / "cache"), COSYVOICE_VOICES=str(scratch / "voices"))
        if model == SEEDED:
            from tools.seeded.make_checkpoint import make

            make(SEEDED, Path(model := str(scratch / SEEDED)), sampled=True, endless=True)
        bench = Bench(model, {"device": "cpu"} | args.options, args.whisper, package, scratch, held)
        for interface, feature, size in chosen(args.only, is_first):
            try:
                for gap in INTERFACES[interface][feature](bench, feature, size):
                    yield Row(label, feature, interface, size, **gap._asdict())
            except NotOfferedError:
                yield Row(label, feature, interface, size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, names = parser.add_argument, [*FEATURES, *INTERFACES, *SIZES, "all"]
    add("models", nargs="*", default=["demo", SEEDED], help=f"folders, hub ids, demo, or {SEEDED}, which it makes")
    only = f"any of: {' '.join(names)}. Features, interfaces or sizes of which none is named are all taken"
    add("--only", nargs="+", choices=names, default=[], metavar="NAME", help=only)
    add("--options", type=json.loads, default={}, help="constructor keywords, as JSON")
    add("--whisper", default="openai/whisper-base", help="default: %(default)s")
    add("--tree", type=Path, default=Path(__file__).parents[2], help="the folder that holds the package to time")
    add("--json", type=Path, metavar="FILE", help="write the rows there")
    add("--before", type=Path, metavar="FILE", help="show the times of such a file too")
    args = parser.parse_args()
    if not any(chosen(args.only, True)):
        parser.error("no interface that --only names offers any of its features")
    package, table = use_tree(args.tree.resolve()), Table(args.before)
    for index, model in enumerate(args.models):
        for row in measure(model, package, args, index == 0):
            table.add(row)
            if args.json:  # after each, so that a failure loses none
                table.save(args.json, tree=str(package.parent), options=args.options, whisper=args.whisper)
    table.show_worst()


if __name__ == "__main__":
    main()
