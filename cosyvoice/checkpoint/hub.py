"""Finding a model folder: on disk, in a hub's cache, or by fetching the files that inference needs."""

import hashlib
import importlib.util
import os
import re
import shutil
import time
import uuid
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from filelock import FileLock

from cosyvoice._environment import environment_defaults
from cosyvoice._files import atomic_path
from cosyvoice.checkpoint.folder import BACKBONE_FILES, VOICES_FILE, Hub, Manifest
from cosyvoice.errors import CosyVoiceWarning, ModelError

T = TypeVar("T")

_RETRY_SECONDS = (0.5, 1, 2, 4)  # the waits after failures in a row that got no further
_SILENT_SECONDS = 30
_LOCK = ".download.lock"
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

    Files that match the hub's are kept and partial ones resumed, and none is put in place until all have arrived.
    Saved voices are left alone. Any other file in `folder` that differs, which may be a fine-tuned one, is replaced
    but kept under another name.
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
        listing = _retrying(partial(client.listing, model_id))
    except Exception as error:  # the clients' errors, and their HTTP libraries', share no other base
        raise _failure(error, model_id, client.name, is_listed=False) from error
    manifest = min(manifests, key=lambda one: len(_missing(one, listing.files)))
    if missing := _missing(manifest, listing.files):
        raise ModelError(
            f"{model_id} on {client.name} lacks {', '.join(missing)}, so it is not a complete {manifest.name} model. "
            f"Use {manifest.hub_ids[hub]} or a fine-tuned copy of it."
        )
    try:
        if folder is None:
            return client.fetch_to_cache(listing, manifest)
        _refuse_another_generation(manifests, manifest, folder)
        _update(client, listing, manifest, folder)
        return folder
    except ModelError:
        raise
    except Exception as error:
        raise _failure(error, model_id, client.name, is_listed=True) from error


@dataclass(frozen=True)
class _HubFile:
    """What a hub says of a file. A mirror may say nothing."""

    size: int | None
    sha256: str | None = None
    git_id: str | None = None

    def is_at(self, path: Path) -> bool:
        if not path.is_file() or self.size not in (None, path.stat().st_size):
            return False
        if self.sha256:
            digest, expected = hashlib.sha256(), self.sha256
        elif self.git_id:
            git_header = b"blob %d\0" % path.stat().st_size
            digest, expected = hashlib.sha1(git_header, usedforsecurity=False), self.git_id
        else:
            return True
        with path.open("rb") as content:
            return hashlib.file_digest(content, lambda: digest).hexdigest() == expected.lower()


@dataclass(frozen=True)
class _Listing:
    model_id: str
    revision: str
    files: Mapping[str, _HubFile]

    def needed(self, manifest: Manifest) -> list[str]:
        names = [*manifest.yamls, *BACKBONE_FILES, VOICES_FILE, *manifest.weights]
        return [name for name in names if name in self.files]


def _refuse_another_generation(manifests: Manifests, wanted: Manifest, folder: Path) -> None:
    own = {*wanted.yamls, *wanted.weights}
    for other in manifests:
        if any((folder / name).exists() for name in {*other.yamls, other.speech_tokenizer} - own):
            raise ModelError(
                f"{folder} holds a {other.name} model, and a {wanted.name} one cannot share it. "
                f"Choose another folder, such as {wanted.default_folder}."
            )


def _update(client: "_HuggingFace | _ModelScope", listing: _Listing, manifest: Manifest, folder: Path) -> None:
    """All old files leave before a new one comes, so that even a killed run leaves no mix of two models to load."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK):
        names = [name for name in listing.needed(manifest) if name != VOICES_FILE or not (folder / name).exists()]
        names = [name for name in names if not listing.files[name].is_at(folder / name)]
        with client.fetched(listing, names, folder) as arrived:
            for name in [*names, *(name for name in manifest.yamls if name not in listing.files)]:
                _set_aside(folder / name)
            for name in names:
                (folder / name).parent.mkdir(exist_ok=True)
                arrived[name].replace(folder / name)


def _set_aside(path: Path) -> None:
    if path.exists():
        spare = path.rename(path.with_name(f"{path.name}.replaced-{uuid.uuid4().hex[:8]}"))
        warnings.warn(f"{path} was replaced; the earlier file is now {spare}.", CosyVoiceWarning, stacklevel=5)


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
            names = {name for one in manifests for name in (*one.yamls, *BACKBONE_FILES, *one.weights)}
            present = {name for name in names if (path / name).is_file()}
            if any(not _missing(manifest, present) for manifest in manifests):
                return path
    return None


def _missing(manifest: Manifest, present: Collection[str]) -> list[str]:
    missing = [name for name in (*BACKBONE_FILES, *manifest.weights) if name not in present]
    return missing if any(name in present for name in manifest.yamls) else [manifest.yamls[0], *missing]


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _retrying(attempt: Callable[[], T], progress: Callable[[], int] = int) -> T:
    """Try again after what may pass. Only getting further than ever earns more tries, so that they end."""
    furthest, waits = progress(), iter(_RETRY_SECONDS)
    while True:
        try:
            return attempt()
        except Exception as error:
            status = _status(error)
            # The HTTP library's errors of transport are none of these; a full disk and offline mode are.
            may_pass = status in (408, 429) or status >= 500 if status else not isinstance(error, OSError | ValueError)
            if progress() > furthest:
                furthest, waits = progress(), iter(_RETRY_SECONDS)
            if not may_pass or (wait := next(waits, None)) is None:
                raise
            time.sleep(wait)


class _FileError(Exception):
    """Names the file that its cause befell."""


def _failure(error: BaseException, model_id: str, hub_name: str, *, is_listed: bool) -> ModelError:
    what = model_id
    if isinstance(error, _FileError) and error.__cause__:
        what, error = f"{error} of {model_id}", error.__cause__
    if (status := _status(error)) in (401, 403, 404):
        if is_listed:
            return ModelError(
                f"{hub_name} lists the model, but refused {what} with status {status}. If the model is gated, accept "
                "its terms and log in; otherwise a proxy or mirror is in the way."
            )
        return ModelError(
            f"{hub_name} has no model {model_id} that you may read. Check the id, and log in if it is private. "
            "If you meant a folder, it does not exist: `cosyvoice download` fetches the published model."
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return ModelError(f"Could not store {what}: {error}. Choose a writable folder with 5 GB free.")
    return ModelError(
        f"Could not download {what} from {hub_name}: {str(error).rstrip('.') or type(error).__name__}. "
        "Check the connection and try again, which resumes the download. `cosyvoice download` can also use the "
        "other hub, or a mirror named in HF_ENDPOINT or MODELSCOPE_ENDPOINT."
    )


class _HuggingFace:
    """Transfers files itself: huggingface_hub discards partial ones when a run ends, and can retry for ever."""

    name = "Hugging Face"

    def cached(self, model_id: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(model_id, BACKBONE_FILES[0])
        return Path(found).parents[1] if isinstance(found, str) else None

    def listing(self, model_id: str) -> _Listing:
        from huggingface_hub import HfApi

        with self._no_telemetry():
            model = HfApi().model_info(model_id, files_metadata=True, timeout=_SILENT_SECONDS)
        if not model.sha or not model.sha.isalnum():
            raise ValueError("the hub named no revision")
        files = {
            file.rfilename: _HubFile(file.size, file.lfs.sha256 if file.lfs else None, file.blob_id)
            for file in model.siblings or []
        }
        return _Listing(model_id, model.sha, files)

    def fetch_to_cache(self, listing: _Listing, manifest: Manifest) -> Path:
        from huggingface_hub import constants
        from huggingface_hub.file_download import repo_folder_name

        cache = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=listing.model_id, repo_type="model"))
        _update(self, listing, manifest, snapshot := cache / "snapshots" / listing.revision)
        (cache / "refs").mkdir(exist_ok=True)
        with atomic_path(cache / "refs" / "main") as scratch:
            scratch.write_text(listing.revision)
        return snapshot

    @contextmanager
    def fetched(self, listing: _Listing, names: Sequence[str], folder: Path) -> Iterator[dict[str, Path]]:
        """Where in `folder` each file waits, whole and checked."""
        arrived = {name: folder / f"{name}.incomplete" for name in names}
        for name, path in arrived.items():
            try:
                with self._no_telemetry():
                    self._transfer(listing, name, path)
            except Exception as error:
                raise _FileError(name) from error
        yield arrived

    def _transfer(self, listing: _Listing, name: str, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        # What was kept may be of an older revision: only the checksum tells, and then the transfer starts over.
        for _ in range(2):
            with path.open("ab") as output:
                _retrying(partial(self._append_rest, listing, name, output), output.tell)
            if listing.files[name].is_at(path):
                return
            path.unlink()
        raise ValueError(f"{name} arrived damaged (its checksum is wrong)")

    @staticmethod
    def _append_rest(listing: _Listing, name: str, output: BinaryIO) -> None:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers, get_session, tqdm

        size, kept = listing.files[name].size, output.tell()
        if size is not None and kept >= size:
            return
        url = hf_hub_url(listing.model_id, name, revision=listing.revision)
        headers = build_hf_headers() | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={kept}-"} if kept else {})
        with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=_SILENT_SECONDS) as reply:
            if reply.status_code == 416:  # nothing lies past what was kept
                return
            reply.raise_for_status()
            if reply.status_code != 206:
                output.truncate(output.seek(0))
            with tqdm(desc=name, total=size, initial=output.tell(), unit="B", unit_scale=True) as progress:
                for block in reply.iter_bytes():
                    progress.update(output.write(block))
                    if size is not None and output.tell() > size:
                        return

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

    def listing(self, model_id: str) -> _Listing:
        from modelscope_hub import HubApi

        found = HubApi().list_repo_files(model_id, "model")
        files = {file.path: _HubFile(file.size or None, getattr(file, "sha256", None)) for file in found}
        return _Listing(model_id, "master", files)

    def fetch_to_cache(self, listing: _Listing, manifest: Manifest) -> Path:
        existing, names = self.cached(listing.model_id), listing.needed(manifest)
        if existing and (existing / VOICES_FILE).exists():
            names = [name for name in names if name != VOICES_FILE]
        return self._transfer(listing, names, None)

    @contextmanager
    def fetched(self, listing: _Listing, names: Sequence[str], folder: Path) -> Iterator[dict[str, Path]]:
        """Where in `folder` each file waits, whole and checked."""
        waiting = folder / ".incomplete"
        if names:
            self._transfer(listing, names, waiting)
        yield {name: waiting / name for name in names}
        shutil.rmtree(waiting, ignore_errors=True)

    @staticmethod
    def _transfer(listing: _Listing, names: Sequence[str], folder: Path | None) -> Path:
        from modelscope.hub.snapshot_download import snapshot_download

        # Left on, the client looks up this machine's cloud region, at an address of the hub's choosing, and reports it.
        with environment_defaults({"MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false"}):
            try:
                target = folder and str(folder)
                path = Path(snapshot_download(listing.model_id, local_dir=target, allow_patterns=list(names)))
            except Exception as error:
                for name, cause in getattr(error, "failed_files", {}).items():
                    raise _FileError(name) from cause
                raise
        # Some versions of the client only log a file that failed.
        if failed := [name for name in names if not listing.files[name].is_at(path / name)]:
            for name in failed:
                (path / name).unlink(missing_ok=True)
            raise ValueError(f"{', '.join(failed)} did not arrive whole")
        return path


_CLIENTS: dict[Hub, _HuggingFace | _ModelScope] = {"huggingface": _HuggingFace(), "modelscope": _ModelScope()}
