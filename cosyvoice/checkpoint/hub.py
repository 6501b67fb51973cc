"""Finding a model folder: on disk, in a hub's cache, or by fetching the files that inference needs."""

import hashlib
import importlib.util
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from cosyvoice._environment import environment_defaults
from cosyvoice._files import atomic_path, keeping_replaced
from cosyvoice.checkpoint.folder import BACKBONE_FILES, VOICES_FILE, Hub, Manifest
from cosyvoice.errors import ModelError

if TYPE_CHECKING:
    from huggingface_hub.hf_api import RepoSibling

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
    if not isinstance(model, str) or not (_published_ids(manifests, model) or _means_hub_id(model)):
        raise ModelError(
            f"There is no model folder at {os.fspath(model)!r}. "
            f"Check the path, or run `cosyvoice download` to fetch the published model into {default.default_folder}."
        )
    return _cached(manifests, model) or download(manifests, model)


def download(manifests: Manifests, model_id: str, folder: Path | None = None, hub: Hub | None = None) -> Path:
    """Fetch a model into `folder`, or into the hub's cache, and return where it is.

    Files that match the hub's are kept and partial ones resumed. Saved voices are left alone. Any other file in
    `folder` that differs, which may be a fine-tuned one, is replaced but kept under another name.
    """
    if not _HUB_ID.fullmatch(model_id):
        raise ModelError(f"{model_id!r} is not a hub id. Give one of the form {manifests[0].hub_ids['huggingface']}.")
    published = _published_ids(manifests, model_id)
    hub = hub or _default_hub(model_id, bool(published))
    if hub not in _CLIENTS:
        raise ModelError(f"Unknown hub {hub!r}. Choose {' or '.join(_CLIENTS)}.")
    if hub == "modelscope" and not _has_modelscope():
        raise ModelError("Downloading from ModelScope needs its client: pip install 'modelscope>=1.40'")
    client, model_id = _CLIENTS[hub], published.get(hub, model_id)
    folder = None if folder is None else Path(folder).expanduser()
    try:
        existing = folder or client.cached(model_id)
        small = [*(name for one in manifests for name in one.yamls), *BACKBONE_FILES]
        small += [] if existing and (existing / VOICES_FILE).exists() else [VOICES_FILE]
        names = {*small, *(name for one in manifests for name in one.weights)}
        # Small files go first: they show a wrong model cheaply, and then the weights' presence means completeness.
        with keeping_replaced([folder / name for name in names] if folder else []):
            path = client.fetch(model_id, small, folder)
            manifest = _manifest_of(manifests, path)
            if not (missing := _missing(path, manifest, BACKBONE_FILES)):
                path = client.fetch(model_id, [*small, *manifest.weights], folder)
                missing = _missing(path, manifest, manifest.weights)
    except Exception as error:  # the clients' errors, and their HTTP libraries', share no other base
        raise _failure(error, model_id, client.name) from error
    if missing:
        raise ModelError(
            f"{model_id} on {client.name} lacks {', '.join(missing)}, so it is not a complete {manifest.name} model. "
            f"Use {manifest.hub_ids[hub]} or a fine-tuned copy of it."
        )
    return path


def _published_ids(manifests: Manifests, model_id: str) -> Mapping[Hub, str]:
    """Empty for any other model, since only the published ones are known to be the same on both hubs."""
    return next((one.hub_ids for one in manifests if model_id in one.hub_ids.values()), {})


def _means_hub_id(text: str) -> bool:
    owner = text.partition("/")[0]
    return bool(_HUB_ID.fullmatch(text)) and owner not in _LOCAL_FOLDER_NAMES and not os.path.isdir(owner)


def _has_modelscope() -> bool:
    return importlib.util.find_spec("modelscope") is not None


def _default_hub(model_id: str, is_published: bool) -> Hub:
    if is_published and not _has_modelscope():
        return "huggingface"
    return "modelscope" if model_id.startswith("iic/") else "huggingface"


def _cached(manifests: Manifests, model_id: str) -> Path | None:
    ids = _published_ids(manifests, model_id) or {_default_hub(model_id, is_published=False): model_id}
    for hub, own_id in ids.items():
        if path := _CLIENTS[hub].cached(own_id):
            manifest = _manifest_of(manifests, path)
            if not _missing(path, manifest, BACKBONE_FILES + manifest.weights):
                return path
    return None


def _manifest_of(manifests: Manifests, folder: Path) -> Manifest:
    return next((one for one in manifests if not _missing(folder, one, ())), manifests[0])


def _missing(folder: Path, manifest: Manifest, names: Sequence[str]) -> list[str]:
    missing = [name for name in names if not (folder / name).is_file()]
    return missing if any((folder / name).is_file() for name in manifest.yamls) else [manifest.yamls[0], *missing]


def _failure(error: Exception, model_id: str, hub_name: str) -> ModelError:
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
        return ModelError(
            f"{hub_name} has no model {model_id} that you may read. Check the id, and log in if it is private. "
            "If you meant a folder, it does not exist: `cosyvoice download` fetches the published model."
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return ModelError(f"Could not store {model_id}: {error}. Choose a writable folder with 4 GB free.")
    return ModelError(
        f"Could not download {model_id} from {hub_name}: {str(error).rstrip('.') or type(error).__name__}. "
        "Check the connection and try again, which resumes the download. `cosyvoice download` can also use the "
        "other hub, or a mirror named in HF_ENDPOINT or MODELSCOPE_ENDPOINT."
    )


class _HuggingFace:
    """Keeps partial files itself, because huggingface_hub's own downloads discard them when a run ends."""

    name = "Hugging Face"

    def cached(self, model_id: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(model_id, BACKBONE_FILES[0])
        return Path(found).parents[1] if isinstance(found, str) else None

    def fetch(self, model_id: str, names: Sequence[str], folder: Path | None) -> Path:
        from huggingface_hub import HfApi, constants, hf_hub_url
        from huggingface_hub.file_download import repo_folder_name

        with self._no_telemetry():
            model = HfApi().model_info(model_id, files_metadata=True, timeout=30)
            if not model.sha or not model.sha.isalnum():
                raise ValueError("the hub named no revision")
            cache = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=model_id, repo_type="model"))
            target = folder or cache / "snapshots" / model.sha
            target.mkdir(parents=True, exist_ok=True)
            with FileLock(target / ".download.lock"):
                for file in model.siblings or []:
                    if file.rfilename in names and not self._matches(target / file.rfilename, file):
                        url = hf_hub_url(model_id, file.rfilename, revision=model.sha)
                        self._transfer(url, target / file.rfilename, file)
        if folder is None:
            (cache / "refs").mkdir(exist_ok=True)
            with atomic_path(cache / "refs" / "main") as scratch:
                scratch.write_text(model.sha)
        return target

    def _transfer(self, url: str, path: Path, file: "RepoSibling") -> None:
        path.parent.mkdir(exist_ok=True)
        partial = path.with_name(f"{path.name}.incomplete")
        # What was kept may be of an older revision: only the checksum tells, and then the transfer starts over.
        for _ in range(2):
            self._append_rest(url, partial, file)
            if self._matches(partial, file):
                partial.replace(path)
                return
            partial.unlink()
        raise ValueError(f"{file.rfilename} arrived damaged (its checksum is wrong)")

    @staticmethod
    def _append_rest(url: str, partial: Path, file: "RepoSibling") -> None:
        from huggingface_hub.file_download import http_get
        from huggingface_hub.utils import build_hf_headers

        with partial.open("ab") as output:
            while file.size is None or output.tell() < file.size:
                kept = output.tell()
                try:
                    http_get(
                        url,
                        output,
                        resume_size=kept,
                        headers=build_hf_headers(),
                        expected_size=file.size,
                        displayed_filename=file.rfilename,
                    )
                    return
                except Exception:  # older clients give up on a dropped connection; go on while bytes arrive
                    if output.tell() <= kept:
                        raise

    @staticmethod
    def _matches(path: Path, file: "RepoSibling") -> bool:
        if not path.is_file() or file.size not in (None, path.stat().st_size):
            return False
        if file.lfs:
            digest, expected = hashlib.sha256(), file.lfs.sha256
        elif file.blob_id:
            git_header = b"blob %d\0" % path.stat().st_size
            digest, expected = hashlib.sha1(git_header, usedforsecurity=False), file.blob_id
        else:  # a mirror that lists no checksums
            return True
        with path.open("rb") as content:
            return hashlib.file_digest(content, lambda: digest).hexdigest() == expected

    @staticmethod
    @contextmanager
    def _no_telemetry() -> Iterator[None]:
        from huggingface_hub import constants

        # The variable of this name is read once, at an import that the caller may already have made.
        before, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
        try:
            yield
        finally:
            constants.HF_HUB_DISABLE_TELEMETRY = before


class _ModelScope:
    name = "ModelScope"

    def cached(self, model_id: str) -> Path | None:
        if not _has_modelscope():
            return None
        from modelscope.hub.snapshot_download import snapshot_download
        from modelscope_hub.errors import CacheError

        try:
            return Path(snapshot_download(model_id, local_files_only=True))
        except CacheError:
            return None

    def fetch(self, model_id: str, names: Sequence[str], folder: Path | None) -> Path:
        from modelscope.hub.snapshot_download import snapshot_download

        # Left on, the client looks up this machine's cloud region, at an address of the hub's choosing, and reports it.
        with environment_defaults({"MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false"}):
            return Path(snapshot_download(model_id, local_dir=folder and str(folder), allow_patterns=list(names)))


_CLIENTS: dict[Hub, _HuggingFace | _ModelScope] = {"huggingface": _HuggingFace(), "modelscope": _ModelScope()}
