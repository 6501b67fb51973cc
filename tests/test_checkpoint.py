import importlib.util
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cosyvoice
from cosyvoice import AutoModel, CosyVoice2, ModelError
from cosyvoice._assets import DEMO_MODEL
from cosyvoice.checkpoint import derived, weights
from cosyvoice.checkpoint.derived import DerivedFiles, file_identity
from cosyvoice.models.registry import open_folder
from cosyvoice.text.tokenizer import TextTokenizer
from tests.support.conformance import check_case
from tests.support.signals import snr
from tests.support.speech import rewrite

WEIGHTS = ["llm.pt", "flow.pt", "hift.pt"]
BACKBONE = [
    f"CosyVoice-BlankEN/{name}" for name in ("config.json", "vocab.json", "merges.txt", "tokenizer_config.json")
]
FILES = ["cosyvoice2.yaml", *WEIGHTS, "speech_tokenizer_v2.onnx", "campplus.onnx", *BACKBONE]


def refused(folder, *words, advice="cosyvoice download"):
    with pytest.raises(ModelError) as caught:
        CosyVoice2(folder, device="cpu")
    for word in (*words, advice):
        assert word in str(caught.value)


def test_a_fine_tuned_folder_in_older_spellings(model_copy, tmp_path):
    def older(name):
        return name.replace("parametrizations.weight.original0", "weight_g").replace(
            "parametrizations.weight.original1", "weight_v"
        )

    rewrite(model_copy / "llm.pt", lambda state: state | {"epoch": 3, "step": 900})
    rewrite(model_copy / "flow.pt", lambda state: {"module": state, "epoch": 3})
    rewrite(
        model_copy / "hift.pt",
        lambda state: {f"generator.{older(k)}": v for k, v in state.items()} | {"discriminator.x.0.w": torch.ones(1)},
    )
    rewrite(model_copy / "cosyvoice2.yaml", lambda text: re.sub(r".*chunk_size.*\n", "", text))
    (model_copy / "cosyvoice2.yaml").rename(model_copy / "cosyvoice.yaml")
    rewrite(model_copy / BACKBONE[2], lambda _: "")
    before = sorted(model_copy.rglob("*"))
    with CosyVoice2(model_copy, device="cpu") as tts:
        check_case(tts, tmp_path, "stream")
    assert sorted(model_copy.rglob("*")) == before


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_files_equal_their_float32_copies(model_copy, dtype):
    audio = []
    for stored in (dtype, torch.float32):
        for name in WEIGHTS:
            rewrite(model_copy / name, lambda state, to=stored: {key: value.to(to) for key, value in state.items()})
        with CosyVoice2(model_copy, device="cpu") as tts:
            audio.append(tts.speak("Hi.", seed=0).samples)
    assert snr(*audio) > 80


def test_without_an_llm_section_the_published_settings_apply(model_copy, endless_model):
    rewrite(model_copy / "cosyvoice2.yaml", lambda text: re.sub(r"\nllm: .*?\n\n", "\n", text, flags=re.S))
    assert open_folder(model_copy).lm == open_folder(endless_model).lm


def test_real_yaml_files_agree(real_data, model_copy):
    configs = []
    for source in ("published-folder/cosyvoice2.yaml", "cosyvoice2-async.yaml"):
        rewrite(model_copy / "cosyvoice2.yaml", lambda _, name=source: (real_data / name).read_text())
        configs.append(open_folder(model_copy).config)
    assert vars(configs[0]) == vars(configs[1])
    assert (configs[0].estimator.mid_stages, configs[0].flow.chunk_frames, configs[0].mel.high_hz) == (
        12,
        50,
        8000,
    )


def test_no_code_in_the_folder_is_run(model_copy, tmp_path):
    marker = tmp_path / "ran"
    rewrite(model_copy / "cosyvoice2.yaml", lambda text: f"x: !apply:os.mkdir [{json.dumps(str(marker))}]\n{text}")

    class Payload:
        def __reduce__(self):
            return marker.mkdir, ()

    rewrite(model_copy / "flow.pt", lambda state: state | {"extra": Payload()})
    refused(model_copy, "flow.pt", "can run code")
    assert not marker.exists()


@pytest.mark.parametrize("name", FILES)
def test_a_missing_file_and_a_git_lfs_pointer(model_copy, name):
    (model_copy / name).unlink()
    refused(model_copy, name, "missing")
    (model_copy / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n")
    refused(model_copy, name, "git lfs pull")


@pytest.mark.parametrize("name", [name for name in FILES if "merges" not in name])
def test_a_truncated_file(model_copy, name):
    content = (model_copy / name).read_bytes()
    (model_copy / name).unlink()
    (model_copy / name).write_bytes(content[: len(content) // 2])
    refused(model_copy, name)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (("channels: [48]", "channels: [64]"), ["flow.pt", "shape (48, 320, 3)"]),
        (("num_mid_blocks: 2", "num_mid_blocks: 3"), ["flow.pt", "lacks", "mid_blocks.2"]),
        (("num_mid_blocks: 2", "num_mid_blocks: 1"), ["flow.pt", "mid_blocks.1", "does not describe"]),
        (("num_heads: 2", "num_heads: two"), ["cosyvoice2.yaml", "flow.decoder.estimator.num_heads"]),
        (("CausalMaskedDiffWithXvec", "MaskedDiffWithXvec"), ["CosyVoice 1"]),
        (("CausalMaskedDiffWithXvec", "CausalMaskedDiffWithDiT"), ["CosyVoice3"]),
    ],
)
def test_a_configuration_that_does_not_fit(model_copy, change, words):
    rewrite(model_copy / "cosyvoice2.yaml", lambda text: text.replace(*change))
    refused(model_copy, *words)


@pytest.mark.parametrize(
    ("name", "lm_file", "command"),
    [
        ("cosyvoice3.yaml", None, "cosyvoice3"),
        ("flow.pt", None, "cosyvoice3"),
        (BACKBONE[0], None, "cosyvoice3"),
        ("llm.rl.pt", "llm.rl.pt", "cosyvoice3 --lm-file llm.rl.pt"),
    ],
)
def test_the_advice_names_this_model_and_this_folder(small3_model, tmp_path, name, lm_file, command):
    folder = shutil.copytree(small3_model, tmp_path / "my model")
    for damage in (lambda path: path.unlink(missing_ok=True), lambda path: path.write_text("{cut")):
        damage(folder / name)
        with pytest.raises(ModelError, match=re.escape(f"`cosyvoice download {command} -o '{folder}'`")):
            AutoModel(model_dir=folder, device="cpu", lm_file=lm_file)


def test_the_advice_for_a_cached_model_names_its_id(small_model, tmp_path):
    folder = shutil.copytree(small_model, tmp_path / "models--someone--tuned/snapshots/c0ffee")
    (folder / "hift.pt").unlink()
    refused(folder, advice=f"`cosyvoice download someone/tuned -o {folder}`")


def test_a_missing_folder(tmp_path):
    refused(tmp_path / "nowhere", "nowhere", advice="`cosyvoice download cosyvoice2`")
    with pytest.raises(ModelError, match=r"`cosyvoice download cosyvoice3 --lm-file llm\.rl\.pt`"):
        AutoModel(model_dir=tmp_path / "Fun-CosyVoice3-0.5B", lm_file="llm.rl.pt")


def test_derived_files_are_made_once_atomically_and_trimmed(tmp_path):
    cache, made = DerivedFiles(tmp_path, max_bytes=25), []

    def make(path):
        made.append(path)
        path.write_bytes(b"0123456789")

    def fail(path):
        path.write_bytes(b"half")
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        cache.get("graph", ["a"], fail)
    first, second = (cache.get("graph", [key], make) for key in "ab")
    assert cache.get("graph", ["a"], make).read_bytes() == b"0123456789"
    assert len(made) == 2
    third = cache.get("graph", ["c"], make)
    assert (first.exists(), second.exists(), third.exists()) == (True, False, True)


def test_processes_wait_for_one_maker(tmp_path):
    code = (
        "import pathlib, sys, time; from cosyvoice.checkpoint.derived import DerivedFiles\n"
        "def make(path): print('made'); time.sleep(2); path.write_text('done')\n"
        "print(DerivedFiles(pathlib.Path(sys.argv[1])).get('graph', [], make).read_text())"
    )
    runs = [subprocess.Popen([sys.executable, "-c", code, tmp_path], stdout=subprocess.PIPE, text=True) for _ in "ab"]
    assert sorted(word for run in runs for word in run.communicate()[0].split()) == ["done", "done", "made"]


def test_new_weights_have_a_new_identity(model_copy):
    rewrite(model_copy / "hift.pt", dict)
    before = file_identity(model_copy / "hift.pt")
    rewrite(model_copy / "hift.pt", lambda state: {key: value + 1 for key, value in state.items()})
    assert file_identity(model_copy / "hift.pt") != before


def test_derived_files_outlive_all_code_but_their_makers(tmp_path):
    """In a copy of the package, each folder's code is edited in turn."""
    package = shutil.copytree(
        Path(cosyvoice.__file__).parent, tmp_path / "cosyvoice", ignore=shutil.ignore_patterns("assets", "__pycache__")
    )

    def derived_file():
        spec = importlib.util.spec_from_file_location("derived", package / "checkpoint" / "derived.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.DerivedFiles(tmp_path / "cache").get("graph", ["same"], Path.touch)

    files = [derived_file()]
    assert derived_file() == files[0]
    sources = {path.parent: path for path in package.rglob("*.py")}
    for source in sources.values():
        source.write_text(source.read_text(encoding="utf-8") + "\n", encoding="utf-8")
        is_maker = source.relative_to(package).parts[0] in ("checkpoint", "llm", "models", "runners")
        assert (derived_file() not in files) == is_maker, source
        files.append(derived_file())
    assert len(files) > len(set(files)) > 4


def zero_the_middle(path, size=1 << 16):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + size] = bytes(size)
    path.unlink()
    path.write_bytes(content)


@pytest.mark.parametrize("name", [*WEIGHTS, "spk2info.pt"])
def test_zeros_inside_a_tensor_are_found(model_copy, name):
    zero_the_middle(model_copy / name, 64)
    refused(model_copy, name, "damaged", advice="Restore it from a copy" if name == "spk2info.pt" else "download")


def test_a_large_file_is_checked_once_until_it_changes(model_copy, monkeypatch):
    rewrite(path := model_copy / "hift.pt", dict)
    check, checked = weights._check_archive, []
    monkeypatch.setattr(derived, "WORTH_REMEMBERING", 0)
    monkeypatch.setattr(weights, "_check_archive", lambda file: checked.append(file) or check(file))
    for version in ("this", "the next"):
        monkeypatch.setattr(derived, "_SOURCE_DIGEST", version)
        weights.WeightFile(path)
    assert checked == [path]
    zero_the_middle(path)
    for _ in range(2):
        with pytest.raises(ModelError, match="damaged"):
            weights.WeightFile(path)


def test_a_file_saved_without_checksums_loads(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"x": torch.ones(9)}, tmp_path / "x.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert weights.load_tensors(tmp_path / "x.pt")["x"].sum() == 9


@pytest.mark.parametrize("source", ["demo", "published"])
def test_merges_cut_at_the_end_of_a_line(request, tmp_path, source):
    folder = shutil.copytree(DEMO_MODEL, tmp_path / "model")
    if source == "published":
        published = request.getfixturevalue("real_data") / "published-folder"
        shutil.copytree(published, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    family = open_folder(folder)
    assert TextTokenizer(family.folder, family.tags).encode("Hello.")
    lines = family.folder.merges.read_bytes().splitlines(keepends=True)
    for kept in (0, len(lines) // 2, -1):
        family.folder.merges.write_bytes(b"".join(lines[:kept]))
        with pytest.raises(ModelError, match=r"merges\.txt is truncated"):
            TextTokenizer(family.folder, family.tags)


@pytest.mark.parametrize("largest_copy", [weights._LARGEST_COPY, 1 << 16], ids=["in memory", "in the cache"])
def test_the_files_of_a_loaded_model_can_be_written_over(small_model, tmp_path, largest_copy):
    code = """
import pathlib, sys
from cosyvoice import CosyVoice2
from cosyvoice.checkpoint import weights
weights._LARGEST_COPY = int(sys.argv[2])
with CosyVoice2(sys.argv[1], device="cpu", flow_steps=1) as tts:
    before = tts.speak("Hi.", seed=0).samples
    for path in pathlib.Path(sys.argv[1]).rglob("*.*"):
        path.write_bytes(b"")
    assert len(before) and (tts.speak("Hi.", seed=0).samples == before).all()
"""
    folder = shutil.copytree(small_model, tmp_path / "model")
    subprocess.run([sys.executable, "-c", code, folder, str(largest_copy)], check=True)


@pytest.mark.parametrize("damage", [b"", b"01234", b"0123400000", None])
def test_a_damaged_derived_file_is_made_again(tmp_path, damage):
    def get():
        return DerivedFiles(tmp_path).get("graph", [], lambda path: path.write_bytes(b"0123456789"))

    get().unlink() if damage is None else get().write_bytes(damage)
    assert get().read_bytes() == b"0123456789"


def test_a_moved_cache_is_still_used(tmp_path):
    DerivedFiles(tmp_path / "here").get("graph", [], lambda path: path.write_text("whole"))
    moved = DerivedFiles((tmp_path / "here").rename(tmp_path / "there"))
    assert moved.get("graph", [], lambda path: pytest.fail("It was made again.")).read_text() == "whole"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("sampling_rate", value) for value in ("0", "true", "0x" + "f" * 5000, "9" * 5000, "2024-13-45", "[" * 3000)),
        *(
            ("sampling_rate", f"!ref {value}")
            for value in ("[1]", "<chunk_size> * <llm>", "²", "<sample_rate> * " * 99)
        ),
        *(("upsample_rates", value) for value in ("[0]", "[[8]]", "[x]", "[null]")),
        ("resblock_dilation_sizes", "[1]"),
        ("mix_ratio", "[1, 2, 3]"),
        ("top_p", ".nan"),
        ("top_p", "9" * 400),
        ("top_p", "[&a0 {x: 1}, " + "".join(f"&a{n + 1} {{<<: [*a{n}, *a{n}]}}, " for n in range(60)) + "]"),
    ],
    ids=lambda text: text[:20],
)
def test_a_value_that_makes_no_sense_is_refused_with_its_file(model_copy, key, value):
    rewrite(model_copy / "cosyvoice2.yaml", lambda text: re.sub(rf"(?<= {key}: ).*", value, text))
    with pytest.raises(ModelError, match=r"cosyvoice2\.yaml"):
        open_folder(model_copy)
