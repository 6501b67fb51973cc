"""Text to ids: Qwen2's byte-level BPE, from the folder's own files."""

from collections.abc import Sequence
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from cosyvoice.checkpoint.folder import ModelFolder, read_json, remedy
from cosyvoice.errors import InputError, ModelError

WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TextTokenizer:
    def __init__(self, folder: ModelFolder, tags: Sequence[str]) -> None:
        """`tags` take the ids after the folder's own, in their order."""
        vocabulary, specials = _read_vocabulary(folder.vocabulary), _read_specials(folder.tokenizer_config)
        first_tag = max([*vocabulary.values(), *specials.values()]) + 1
        specials |= {tag: i for i, tag in enumerate([tag for tag in tags if tag not in specials], first_tag)}
        if max(specials.values()) >= folder.backbone.integer("vocab_size"):
            raise ModelError(
                f"{folder.vocabulary} has more ids than the LM's text table has rows. "
                f"Use the tokenizer files of this model. {remedy(folder.vocabulary)}"
            )
        self._tokenizer = Tokenizer(_read_bpe(folder, vocabulary, specials))
        self._tokenizer.normalizer = normalizers.NFC()
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(WORD_PATTERN), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        self._tokenizer.decoder = decoders.ByteLevel()
        self._tokenizer.add_special_tokens([AddedToken(text, normalized=False, special=True) for text in specials])

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The text is not valid Unicode: it has a lone surrogate at {error.start}.") from None
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids: list[int]) -> str:
        if unknown := [token for token in ids if token < 0 or self._tokenizer.id_to_token(token) is None]:
            raise InputError(f"The text id {unknown[0]} is not in this model's vocabulary.")
        return self._tokenizer.decode(ids, skip_special_tokens=False)


def _read_vocabulary(path: Path) -> dict[str, int]:
    vocabulary = read_json(path)
    if not vocabulary or not all(isinstance(number, int) and number >= 0 for number in vocabulary.values()):
        raise _damaged(path, "it does not map tokens to ids")
    return vocabulary


def _read_specials(path: Path) -> dict[str, int]:
    added = read_json(path).get("added_tokens_decoder", {})
    try:
        return {str(entry["content"]): int(number) for number, entry in added.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise _damaged(path, "its added tokens cannot be read") from None


def _read_bpe(folder: ModelFolder, vocabulary: dict[str, int], specials: dict[str, int]) -> models.BPE:
    try:
        lines = folder.merges.read_text(encoding="utf-8-sig").splitlines()
        pairs = (line.split(" ") for line in lines if line and not line.startswith("#version"))
        merges = [(left, right) for left, right in pairs]
        # Counting would not do: the published file has no merge for thousands of tokens. But it does end on the last.
        last = _last_joined(vocabulary, specials)
        if last is not None and not any(left + right == last for left, right in reversed(merges)):
            raise ValueError(f"no line makes token {vocabulary[last]}")
        return models.BPE(vocabulary | specials, merges)
    except Exception as error:  # tokenizers raises a bare Exception
        raise _damaged(folder.merges, error) from error


def _last_joined(vocabulary: dict[str, int], specials: dict[str, int]) -> str | None:
    """The token of the highest id that is two others joined. None for single bytes, and any placeholders after them."""
    if not any(len(token) == 2 for token in vocabulary):  # which any first merge makes
        return None
    for token in sorted(vocabulary, key=vocabulary.__getitem__, reverse=True):
        cuts = range(1, len(token))
        if token not in specials and any(token[:cut] in vocabulary and token[cut:] in vocabulary for cut in cuts):
            return token
    return None


def _damaged(path: Path, problem: object) -> ModelError:
    return ModelError(f"{path} is truncated or damaged ({problem}). {remedy(path)}")
