"""The control tags that the model was trained on."""

import re

# In id order: the tokenizer numbers them as they stand here.
CONTROL_TAGS: tuple[str, ...] = (
    "<|endofprompt|>",
    "[breath]",
    "<strong>",
    "</strong>",
    "[noise]",
    "[laughter]",
    "[cough]",
    "[clucking]",
    "[accent]",
    "[quick_breath]",
    "<laughter>",
    "</laughter>",
    "[hissing]",
    "[sigh]",
    "[vocalized-noise]",
    "[lipsmack]",
    "[mn]",
)
TAG = re.compile("|".join(map(re.escape, CONTROL_TAGS)))

# While a sentence is read, each tag is one private-use character, so that no rule can reach inside it.
STAND_INS = {tag: chr(0xF0000 + i) for i, tag in enumerate(CONTROL_TAGS)}
ANY_STAND_IN = "".join(STAND_INS.values())
SOUNDS = "".join(stand_in for tag, stand_in in STAND_INS.items() if tag.startswith("["))
_TAGS_BY_STAND_IN = {ord(stand_in): tag for tag, stand_in in STAND_INS.items()}


def restore_tags(text: str) -> str:
    return text.translate(_TAGS_BY_STAND_IN)
