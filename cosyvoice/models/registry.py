"""The model families, and which one a folder holds."""

import os
from dataclasses import replace
from pathlib import Path

from cosyvoice._assets import DEMO_MODEL, DEMO_NAME
from cosyvoice.checkpoint.folder import CLASS_KEY, Manifest, ModelFolder, download_command, read_yaml
from cosyvoice.checkpoint.hub import locate
from cosyvoice.errors import InputError, ModelError
from cosyvoice.models.base import Family
from cosyvoice.models.cosyvoice2 import CosyVoice2Family
from cosyvoice.models.cosyvoice3 import CosyVoice3Family

FAMILIES: tuple[type[Family], ...] = (CosyVoice2Family, CosyVoice3Family)  # the first is the default
_FIRST_GENERATIONS_FLOW = "MaskedDiffWithXvec"

MANIFESTS = tuple(family.manifest for family in FAMILIES)

ModelDir = str | os.PathLike[str] | None


def manifests(first: str | None = None, lm_file: str | None = None) -> list[Manifest]:
    """Every family's. That of the name `first`, in any case, is the default among them."""
    if lm_file is not None and (not isinstance(lm_file, str) or not lm_file or Path(lm_file).name != lm_file):
        raise InputError(f"lm_file must name a file in the model's folder, such as 'llm.rl.pt', not {lm_file!r}.")
    found = [replace(family.manifest, lm=lm_file or family.manifest.lm) for family in FAMILIES]
    return sorted(found, key=lambda manifest: manifest.name.lower() != (first or "").lower())


def is_family_name(model: object) -> bool:
    """Whether `model` is one in lower case, which stands for that family's published model."""
    return any(model == family.manifest.name.lower() for family in FAMILIES)


def open_model(model: ModelDir, lm_file: str | None = None, required: str | None = None) -> Family:
    """A folder, a hub id, "demo", a family's name, or None for the published model of the `required` family."""
    if not isinstance(model, str | os.PathLike | None):
        raise InputError(f"model_dir must be a folder, a hub id or None, not {type(model).__name__}.")
    if model == DEMO_NAME:
        path = DEMO_MODEL
    elif isinstance(model, str) and is_family_name(model) and not os.path.isdir(model):
        path = locate(manifests(model, lm_file), None)
    else:
        path = locate(manifests(required, lm_file), model)
    return open_folder(path, lm_file, required)


def open_folder(path: Path, lm_file: str | None = None, required: str | None = None) -> Family:
    yaml = read_yaml(path, [name for manifest in manifests(required) for name in manifest.yamls])
    flow_class = yaml.section("flow").value(CLASS_KEY, "")
    if flow_class == _FIRST_GENERATIONS_FLOW:
        raise ModelError(
            f"{yaml.file} describes a CosyVoice 1 model, which is another architecture. "
            "This library runs CosyVoice2 and CosyVoice3: fetch one with `cosyvoice download`."
        )
    family = max(FAMILIES, key=lambda one: (one.flow_class == flow_class, yaml.file.name in one.manifest.yamls))
    name = family.manifest.name
    if required is not None and required != name:
        raise ModelError(
            f"{yaml.file} describes a {name} model, not {required}. Load it with {name} or AutoModel, "
            f"or fetch the other with `{download_command(required.lower(), lm_file or Manifest.lm)}`."
        )
    return family(ModelFolder(path, manifests(name, lm_file)[0], yaml))
