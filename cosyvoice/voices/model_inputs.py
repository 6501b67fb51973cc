"""Everything that turns text and audio into a model's inputs. Each part loads when first used."""

import re
import warnings
from collections.abc import Mapping
from functools import cached_property

import torch

from cosyvoice.audio.decode import AudioSource, read_prompt
from cosyvoice.checkpoint.derived import file_digest
from cosyvoice.checkpoint.folder import ModelFolder
from cosyvoice.errors import CosyVoiceWarning, InputError
from cosyvoice.text import TextFrontend
from cosyvoice.text.tokenizer import TextTokenizer
from cosyvoice.voices.prompt_encoder import PromptEncoder
from cosyvoice.voices.voice import Voice

# Letters a second, a syllabic character counting three. People say about 13; these bounds leave room for any of them.
_PLAUSIBLE_PACE = (2.0, 36.0)
_SYLLABIC = re.compile(r"[\d\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")


class ModelInputs:
    def __init__(
        self, folder: ModelFolder, device: torch.device, pronunciations: Mapping[str, str] | None = None
    ) -> None:
        self.folder, self._device = folder, device
        self.tokenizer = tokenizer = TextTokenizer(folder)
        self.text = TextFrontend(lambda text: len(tokenizer.encode(text)), pronunciations)

    @cached_property
    def prompt_models(self) -> str:
        """Voices depend on these two files alone, so they survive a fine-tuned LM or flow."""
        return file_digest(self.folder.speech_tokenizer, self.folder.speaker_encoder)

    @cached_property
    def prompts(self) -> PromptEncoder:
        return PromptEncoder(self.folder, self.prompt_models, self._device)

    def unload(self) -> None:
        vars(self).pop("prompts", None)

    def clone(self, audio: AudioSource, transcript: str | None) -> Voice:
        if transcript is not None and not isinstance(transcript, str):
            raise InputError(f"The transcript must be a string, not {type(transcript).__name__}.")
        clip = read_prompt(audio)
        if not (transcript and transcript.strip()):
            return Voice(self.prompts.voice_print(clip))
        self.tokenizer.encode(transcript)  # refuses what is not text now, not at each later use
        letters = sum(map(str.isalnum, transcript)) + 2 * len(_SYLLABIC.findall(transcript))
        slowest, fastest = _PLAUSIBLE_PACE
        if not slowest * (clip.seconds - 1) <= letters <= fastest * clip.seconds:
            warnings.warn(
                f"The transcript is too {'long' if letters > fastest * clip.seconds else 'short'} for "
                f"{clip.seconds:.1f} s of audio, which makes words leak or go missing. Give the exact words, or none.",
                CosyVoiceWarning,
                stacklevel=3,
            )
        return Voice(self.prompts.voice_print(clip), transcript)

    def fits(self, voice: Voice) -> bool:
        return voice._print.fits(self.folder.config.flow, self.prompt_models)
