"""The hub's calls. Tests start many processes with these, which are spared the import of torch."""

from functools import partial

from cosyvoice.checkpoint import hub as hubs
from cosyvoice.checkpoint.folder import MODELS_FOLDER, Manifest
from cosyvoice.errors import ModelError

__all__ = ["DEFAULT_FOLDER", "PUBLISHED_MODEL", "ModelError", "download", "locate"]

PUBLISHED_MODEL = "FunAudioLLM/CosyVoice2-0.5B"
DEFAULT_FOLDER = MODELS_FOLDER / "CosyVoice2-0.5B"
HUB_IDS = {"huggingface": PUBLISHED_MODEL, "modelscope": "iic/CosyVoice2-0.5B"}
MANIFEST = Manifest(
    "CosyVoice2", ("cosyvoice2.yaml", "cosyvoice.yaml"), "speech_tokenizer_v2.onnx", HUB_IDS, DEFAULT_FOLDER
)

THIRD_IDS = dict.fromkeys(HUB_IDS, "FunAudioLLM/Fun-CosyVoice3-0.5B-2512")
THIRD_FOLDER = MODELS_FOLDER / "Fun-CosyVoice3-0.5B"
MANIFESTS = (
    MANIFEST,
    Manifest("CosyVoice3", ("cosyvoice3.yaml",), "speech_tokenizer_v3.onnx", THIRD_IDS, THIRD_FOLDER),
)

locate = partial(hubs.locate, MANIFESTS)


def download(model_id=PUBLISHED_MODEL, folder=None, hub=None):
    return hubs.download(MANIFESTS, model_id, folder, hub)
