"""Language models: Llama, Mistral, Qwen and Gemma, from GGUF files and Hugging Face folders."""
