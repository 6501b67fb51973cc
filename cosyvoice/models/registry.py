"""The model families, and which one a folder holds."""

import os
from pathlib import Path

from cosyvoice._assets import DEMO_MODEL, DEMO_NAME
from cosyvoice.checkpoint.folder import ModelFolder, read_yaml
from cosyvoice.checkpoint.hub import locate
from cosyvoice.checkpoint.yaml_data import CLASS_KEY
from cosyvoice.errors import InputError, ModelError
from cosyvoice.models.base import Family
from cosyvoice.models.cosyvoice2 import CosyVoice2Family

FAMILIES: tuple[type[Family], ...] = (CosyVoice2Family,)  # the first is the default
MANIFESTS = tuple(family.manifest for family in FAMILIES)
_OTHER_FLOW_CLASSES = {"MaskedDiffWithXvec": "CosyVoice 1", "CausalMaskedDiffWithDiT": "CosyVoice 3"}


def open_model(model: str | os.PathLike[str] | None) -> Family:
    """A folder, a hub id, "demo", or None for the published model."""
    if not isinstance(model, str | os.PathLike | None):
        raise InputError(f"model_dir must be a folder, a hub id or None, not {type(model).__name__}.")
    return open_folder(DEMO_MODEL if model == DEMO_NAME else locate(MANIFESTS, model))


def open_folder(path: Path) -> Family:
    yaml = read_yaml(path, [*(name for manifest in MANIFESTS for name in manifest.yamls), "cosyvoice3.yaml"])
    flow_class = yaml.section("flow").value(CLASS_KEY, "")
    if other := _OTHER_FLOW_CLASSES.get(flow_class):
        raise ModelError(
            f"{yaml.file} describes a {other} model, which is another architecture. "
            "This library runs CosyVoice2: fetch it with `cosyvoice download`."
        )
    family = next((family for family in FAMILIES if family.flow_class == flow_class), FAMILIES[0])
    return family(ModelFolder(path, family.manifest, yaml))
