"""The files of the model folder that are not trained: its configuration, text tokenizer and word list."""

import json
from pathlib import Path

from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from cosyvoice.checkpoint.folder import Section, read_json
from cosyvoice.models.cosyvoice2 import CosyVoice2Config
from cosyvoice.text.markup import CONTROL_TAGS
from cosyvoice.text.tokenizer import WORD_PATTERN
from tools.demo.speech_tokens import SpeechTokens
from tools.demo.vocabulary import COMMA, NUMBERS, STOP, WORDS, listed_words

BACKBONE = "CosyVoice-BlankEN"
_MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-06,
    "rope_theta": 1000000.0,
}


def spellings() -> dict[str, str]:
    """Every piece of text that is one spoken token, and the unit it says."""
    pieces = dict.fromkeys(".?!", STOP) | dict.fromkeys(",;:", COMMA) | {"'clock": "'clock"}
    for word in (word for word in WORDS if word.isalpha()):
        cases = [word, word.capitalize(), *([word.upper()] if word in ("am", "pm") else [])]
        pieces |= {space + case: word for case in cases for space in ("", " ")}
    return pieces | {f"-{word}": word for word in NUMBERS}


def _bpe(model: models.BPE) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORD_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer


def write_blueprint(work: Path) -> None:
    folder = work / "model"
    (folder / BACKBONE).mkdir(parents=True, exist_ok=True)
    template = (Path(__file__).parent / "cosyvoice2.yaml.in").read_text("utf-8")
    (folder / "cosyvoice2.yaml").write_text(template.format(speech_vocab=SpeechTokens(work).size), "utf-8")
    (folder / "words.txt").write_text("".join(f"{word}\n" for word in listed_words()), "utf-8")

    # With room for every merge, training goes on until each spelling is a single token.
    tokenizer = _bpe(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(spellings(), trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    tokenizer.model.save(str(folder / BACKBONE))
    size = tokenizer.get_vocab_size()
    files = {
        "config": {
            "architectures": ["Qwen2ForCausalLM"],
            "model_type": "qwen2",
            "hidden_act": "silu",
            "tie_word_embeddings": True,
            "vocab_size": size + len(_MARKERS) + len(CONTROL_TAGS),
            **_SIZES,
        },
        "tokenizer_config": {
            "tokenizer_class": "Qwen2Tokenizer",
            "added_tokens_decoder": {size + i: {"content": text, "special": True} for i, text in enumerate(_MARKERS)},
        },
    }
    for name, content in files.items():
        (folder / BACKBONE / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n", "utf-8")


def read_blueprint(work: Path) -> CosyVoice2Config:
    backbone = work / "model" / BACKBONE / "config.json"
    return CosyVoice2Config(Section.from_yaml(work / "model/cosyvoice2.yaml"), Section(backbone, read_json(backbone)))


def read_tokenizer(work: Path) -> Tokenizer:
    """The package's tokenizer needs a whole folder, and there are no weights yet."""
    files = work / "model" / BACKBONE
    tokenizer = _bpe(models.BPE.from_file(str(files / "vocab.json"), str(files / "merges.txt")))
    tokenizer.add_special_tokens([*_MARKERS, *CONTROL_TAGS])
    return tokenizer
