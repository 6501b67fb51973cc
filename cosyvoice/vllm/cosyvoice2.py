"""What programs pass to vLLM's `ModelRegistry.register_model`. They need not: our plugin registers the model."""

__all__ = ["CosyVoice2ForCausalLM"]

# vLLM's lazy form of a class, so that registering it loads no kernels and starts no CUDA in the caller's process.
CosyVoice2ForCausalLM = "cosyvoice.llm.vllm.model:SpeechLM"
