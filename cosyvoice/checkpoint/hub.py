"""Finding a model folder: on disk, in a hub's cache, or by fetching the files that inference needs."""

import hashlib
import importlib.util
import os
import re
import shutil
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from cosyvoice._environment import environment_defaults
from cosyvoice.checkpoint.folder import BACKBONE_FILES, VOICES_FILE, Hub, Manifest, download_command, lfs_pointer
from cosyvoice.errors import CosyVoiceWarning, ModelError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_LOCAL_FOLDER_NAMES = {"pretrained_models", "models", "model", "checkpoints", "weights"}

Manifests = Sequence[Manifest]  # of the families that may be met; the first is the default


def locate(manifests: Manifests, model: str | os.PathLike[str] | None) -> Path:
    """The folder for a path, a hub id, or None (the published model). The network is used only for what is absent."""
    default = manifests[0]
    if model is None:
        if default.default_folder.is_dir():
            return default.default_folder
        model = default.hub_ids["huggingface"]
    path = Path(os.path.expanduser(model))
    if os.fspath(model) and os.path.isdir(path):
        return path
    if os.path.isfile(path):
        raise ModelError(f"{path} is a file. Give the model's folder, which holds {default.yamls[0]}.")
    if not isinstance(model, str) or not (_published_ids(manifests, model) or is_hub_id(model)):
        meant = next((one for one in manifests if one.default_folder.name == path.name), default)
        raise ModelError(
            f"There is no model folder at {os.fspath(model)!r}. Check the path, or run "
            f"`{download_command(meant.name.lower(), meant.lm)}` to fetch {meant.name} into {meant.default_folder}."
        )
    return _cached(manifests, model) or download(manifests, model)


def download(manifests: Manifests, model_id: str, folder: Path | None = None, hub: Hub | None = None) -> Path:
    """Fetch the files of a model that `folder`, or the hub's cache, lacks, and return where they are."""
    if not _HUB_ID.fullmatch(model_id):
        raise ModelError(f"{model_id!r} is not a hub id. Give one of the form {manifests[0].hub_ids['huggingface']}.")
    published = _published_ids(manifests, model_id)
    hub = hub or _default_hub(model_id, bool(published))
    if hub not in _CLIENTS:
        raise ModelError(f"Unknown hub {hub!r}. Choose {' or '.join(_CLIENTS)}.")
    if hub == "modelscope" and not _has_modelscope():
        raise ModelError("Downloading from ModelScope needs its client: pip install '.[modelscope]'")
    client, model_id = _CLIENTS[hub], published.get(hub, model_id)
    with _explained(model_id, client.name):
        listed = client.listing(model_id, _file_names(manifests))
        manifest = min(manifests, key=lambda one: len(_missing(one, listed)))
        if missing := _missing(manifest, listed):
            raise ModelError(
                f"{model_id} on {client.name} lacks {', '.join(missing)}, so it is not a complete {manifest.name} "
                f"model. Use {manifest.hub_ids[hub]} or a fine-tuned copy of it."
            )
        files = {name: listed[name] for name in sorted(listed.keys() & _file_names([manifest]))}
        if folder is None:
            return _fill_cache(client, model_id, files)
        _refuse_another_generation(manifests, manifest, folder := Path(folder).expanduser())
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".download.lock"):
            _fill_folder(client, model_id, files, manifest, folder)
        return folder


@dataclass(frozen=True)
class _HubFile:
    size: int | None
    checksum: str  # SHA-256, or git's SHA-1 for a small file; a mirror may give anything else

    def is_at(self, path: Path) -> bool:
        if not path.is_file() or self.size not in (None, size := path.stat().st_size) or lfs_pointer(path):
            return False
        if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", self.checksum):
            return True
        is_git = len(self.checksum) == 40
        digest = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False) if is_git else hashlib.sha256()
        with path.open("rb") as content:
            return hashlib.file_digest(content, lambda: digest).hexdigest() == self.checksum

    def may_go_to(self, path: Path) -> bool:
        """Whether nothing is there, or only a Git LFS pointer to this very file."""
        return not os.path.lexists(path) or (path.is_file() and f"sha256:{self.checksum}" in lfs_pointer(path).split())


def _fill_folder(
    client: "_Client", model_id: str, files: Mapping[str, _HubFile], manifest: Manifest, folder: Path
) -> None:
    """A file that differs from the hub's may be a fine-tuned one. It stays, and nothing is added that overrides it."""
    names = [name for name, file in files.items() if file.may_go_to(folder / name)]
    yamls = [name for name in manifest.yamls if (folder / name).exists()]
    kept = [name for name in files if name not in (*names, VOICES_FILE) and not files[name].is_at(folder / name)]
    kept += [name for name in yamls[:1] if name not in files]
    if kept:
        names = [name for name in names if name != VOICES_FILE and not (yamls and name in manifest.yamls)]
        notice = (
            f"{folder} has its own {', '.join(kept)} in place of {model_id}'s, and no file is ever replaced. "
            "To get that model unchanged, move what differs away, or choose another folder."
        )
        if not names:
            raise ModelError(notice)
        warnings.warn(f"Only {', '.join(names)} will be fetched. {notice}", CosyVoiceWarning, stacklevel=4)
    # Not straight into the folder, where the client would replace files, and leave ones that were not yet checked.
    waiting = folder / ".incomplete"
    if names:
        _check(client.fetch(model_id, names, waiting), {name: files[name] for name in names})
    for name in names:
        if files[name].may_go_to(folder / name):  # it may have been put there meanwhile
            (folder / name).parent.mkdir(exist_ok=True)
            (waiting / name).replace(folder / name)
    shutil.rmtree(waiting, ignore_errors=True)


def _fill_cache(client: "_Client", model_id: str, files: Mapping[str, _HubFile]) -> Path:
    before = client.cached(model_id)
    names = [name for name in files if not (before and (before / name).exists())]
    path = client.fetch(model_id, names, None) if names or not before else before
    if before and path != before:  # the hub has a newer revision
        client.fetch(model_id, [*files], None)
    # Revisions share their files, so the voices may be ones that the user saved into an earlier one.
    _check(path, {name: files[name] for name in names if name != VOICES_FILE})
    return path


def _check(folder: Path, files: Mapping[str, _HubFile]) -> None:
    """Hugging Face's client compares no checksums, and returns what it has if the hub stops answering."""
    if failed := [name for name, file in files.items() if not file.is_at(folder / name)]:
        for name in failed:
            (folder / name).resolve().unlink(missing_ok=True)  # in a cache, the name is a link
            (folder / name).unlink(missing_ok=True)
        raise ValueError(f"{', '.join(failed)} did not arrive whole")


def _refuse_another_generation(manifests: Manifests, wanted: Manifest, folder: Path) -> None:
    own = {*wanted.yamls, *wanted.weights}
    for other in manifests:
        if any((folder / name).exists() for name in {*other.yamls, other.speech_tokenizer} - own):
            raise ModelError(
                f"{folder} holds a {other.name} model, and a {wanted.name} one cannot share it. "
                f"Choose another folder, such as {wanted.default_folder}."
            )


def _published_ids(manifests: Manifests, model_id: str) -> Mapping[Hub, str]:
    """Empty for any other model, since only the published ones are known to be the same on both hubs."""
    return next((one.hub_ids for one in manifests if model_id in one.hub_ids.values()), {})


def is_hub_id(text: object) -> bool:
    """As opposed to the path of a folder that is not there, which is no hub's business."""
    if not isinstance(text, str):
        return False
    owner = text.partition("/")[0]
    return bool(_HUB_ID.fullmatch(text)) and owner not in _LOCAL_FOLDER_NAMES and not os.path.isdir(owner)


def _has_modelscope() -> bool:
    return importlib.util.find_spec("modelscope_hub") is not None


def _default_hub(model_id: str, is_published: bool) -> Hub:
    if is_published and not _has_modelscope():
        return "huggingface"
    return "modelscope" if model_id.startswith("iic/") else "huggingface"


def _cached(manifests: Manifests, model_id: str) -> Path | None:
    ids = _published_ids(manifests, model_id) or {_default_hub(model_id, is_published=False): model_id}
    for hub, own_id in ids.items():
        if path := _CLIENTS[hub].cached(own_id):
            present = {name for name in _file_names(manifests) if (path / name).is_file()}
            if any(not _missing(manifest, present) for manifest in manifests):
                return path
    return None


def _file_names(manifests: Manifests) -> set[str]:
    return {name for one in manifests for name in (*one.yamls, *BACKBONE_FILES, VOICES_FILE, *one.weights)}


def _missing(manifest: Manifest, present: Collection[str]) -> list[str]:
    missing = [name for name in (*BACKBONE_FILES, *manifest.weights) if name not in present]
    return missing if any(name in present for name in manifest.yamls) else [manifest.yamls[0], *missing]


@contextmanager
def _explained(model_id: str, hub_name: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the clients' errors, and their HTTP libraries', share no other base
        cause = next(iter(getattr(error, "failed_files", {}).values()), error)
        responses = (getattr(one, "response", None) for one in (cause, cause.__cause__))
        status = next((response.status_code for response in responses if response is not None), None)
        if status in (401, 404):
            problem = (
                f"{hub_name} has no model {model_id} that you may read. Check the id, and log in if it is private "
                "or gated. If you meant a folder, it does not exist."
            )
        elif status == 403:
            problem = (
                f"The request for {model_id} on {hub_name} was refused with status 403. If the model is gated, "
                "accept its terms; otherwise a proxy or mirror is in the way."
            )
        elif isinstance(cause, OSError) and cause.errno and not isinstance(cause, ConnectionError | TimeoutError):
            problem = f"Could not store {model_id}: {cause}. Choose a writable folder with 5 GB free."
        else:
            problem = (
                f"Could not download {model_id} from {hub_name}: {str(cause).rstrip('.') or type(cause).__name__}. "
                "Check the connection and try again; finished files are kept. `cosyvoice download --hub` chooses "
                "the other hub, and HF_ENDPOINT or MODELSCOPE_ENDPOINT a mirror."
            )
        raise ModelError(problem) from error


@contextmanager
def no_telemetry() -> Iterator[None]:
    """For Hugging Face's client."""
    from huggingface_hub import constants

    # The variable of this name is read once, at an import that the caller may already have made.
    before, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = before


class _HuggingFace:
    name = "Hugging Face"

    def cached(self, model_id: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(model_id, BACKBONE_FILES[0])
        return Path(found).parents[1].resolve() if isinstance(found, str) else None

    @no_telemetry()
    def listing(self, model_id: str, names: Collection[str]) -> dict[str, _HubFile]:
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

        # `model_info` would give up at once on a hub that is busy, and wait for ever on one that is silent.
        reply = http_backoff(
            "GET", f"{constants.ENDPOINT}/api/models/{model_id}", headers=build_hf_headers(), timeout=30
        )
        hf_raise_for_status(reply)
        listed = {file["rfilename"] for file in reply.json()["siblings"]}
        # A mirror's list may hold no sizes or checksums, but each file's headers do.
        urls = {name: hf_hub_url(model_id, name) for name in names if name in listed}
        headers = {name: get_hf_file_metadata(url, retry_on_errors=True) for name, url in urls.items()}
        return {name: _HubFile(file.size, file.etag or "") for name, file in headers.items()}

    @no_telemetry()
    def fetch(self, model_id: str, names: list[str], folder: Path | None) -> Path:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(model_id, local_dir=folder, allow_patterns=names))


class _ModelScope:
    name = "ModelScope"

    def cached(self, model_id: str) -> Path | None:
        if not _has_modelscope():
            return None
        from modelscope_hub.compat import snapshot_download
        from modelscope_hub.errors import CacheError

        try:
            return Path(snapshot_download(model_id, local_files_only=True))
        except CacheError:
            return None

    def listing(self, model_id: str, names: Collection[str]) -> dict[str, _HubFile]:
        from modelscope_hub import HubApi

        found = HubApi().list_repo_files(model_id, "model")
        return {file.path: _HubFile(file.size or None, file.sha256 or "") for file in found if file.path in names}

    def fetch(self, model_id: str, names: list[str], folder: Path | None) -> Path:
        from modelscope_hub.compat import snapshot_download

        # Left on, the client looks up this machine's cloud region, at an address of the hub's choosing, and reports it.
        with environment_defaults({"MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false"}):
            return Path(snapshot_download(model_id, local_dir=folder and str(folder), allow_patterns=names))


_Client = _HuggingFace | _ModelScope
_CLIENTS: dict[Hub, _Client] = {"huggingface": _HuggingFace(), "modelscope": _ModelScope()}
