"""Private. The LM inside vLLM's processes, and how they are run."""

ARCHITECTURE = "CosyVoiceEngineQwen2LM"


def register() -> None:
    """The `vllm.general_plugins` entry point. vLLM calls it in every one of its processes, Ray workers included."""
    from vllm import ModelRegistry

    if ARCHITECTURE not in ModelRegistry.get_supported_archs():
        ModelRegistry.register_model(ARCHITECTURE, "cosyvoice.llm.vllm.model:SpeechLM")
