"""The LM's id space, and how a prompt is laid out in it."""

from collections.abc import Iterable, Sequence

from cosyvoice.models.cosyvoice2.config import LmConfig

MIN_SPEECH_PER_TEXT = 2
MAX_SPEECH_PER_TEXT = 20


class IdSpace:
    """One table for all inputs: the LM's outputs (speech ids, END, unused, FILL), then text ids, START and TASK."""

    def __init__(self, config: LmConfig) -> None:
        self.end = config.speech_vocab
        self.first_text = config.outputs
        self.start = config.outputs + config.text_vocab
        self.task = self.start + 1
        self.size = self.task + 1

    def text(self, ids: Iterable[int]) -> list[int]:
        return [self.first_text + token for token in ids]


def whole_prompt(config: LmConfig, lead: Sequence[int], text: Sequence[int], speech: Sequence[int]) -> list[int]:
    """`lead` is the transcript of `speech`, or an instruction, or empty."""
    ids = IdSpace(config)
    return [ids.start, *ids.text([*lead, *text]), ids.task, *speech]


def interleaved_prompt(config: LmConfig, text: Sequence[int], speech: Sequence[int]) -> tuple[list[int], int]:
    """Lay out groups of text and speech up to the first speech slot that is still empty.

    Returns the ids and how many slots are empty in that group. If none are, every whole group of text is filled, and
    the ids go on as they must when the text is complete: the rest of it, TASK, and the rest of the speech.
    """
    ids = IdSpace(config)
    prompt = [ids.start]
    groups = len(text) // config.text_group
    for group in range(groups):
        filled = speech[group * config.speech_group : (group + 1) * config.speech_group]
        prompt += [*ids.text(text[group * config.text_group : (group + 1) * config.text_group]), *filled]
        if len(filled) < config.speech_group:
            return prompt, config.speech_group - len(filled)
    rest = ids.text(text[groups * config.text_group :])
    return [*prompt, *rest, ids.task, *speech[groups * config.speech_group :]], 0
