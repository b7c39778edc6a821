"""Language models: Llama, Mistral, Qwen and Gemma, from GGUF files and Hugging Face folders."""

from ..nn.sampling import LogitsProcessor
from .model import LanguageModel
from .sequence import Sequence

__all__ = ["LanguageModel", "LogitsProcessor", "Sequence"]
