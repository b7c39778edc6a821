"""Generate text with a language model from Hugging Face, quantized as it loads.

python examples/llama.py "Why is the sky blue?" --format q4_0
"""

import argparse

from numbamm.llm import LanguageModel, LogitsProcessor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--model", default=MODEL, help="a GGUF file, a folder or a hub id")
    parser.add_argument("--format", help="such as q4_0 or q8_0 (default: not quantized)")
    parser.add_argument("--tokens", type=int, default=200, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0.2)
    parser.add_argument("--seed", type=int)
    arguments = parser.parse_args()

    model = LanguageModel.load(arguments.model, quantize=arguments.format)
    chat = [{"role": "user", "content": arguments.prompt}]
    prompt = chat if model.chat_template else arguments.prompt
    sampler = LogitsProcessor(arguments.temperature, 50, arguments.seed)
    for text in model.stream(prompt, arguments.tokens, sampler):
        print(text, end="", flush=True)
    print()


if __name__ == "__main__":
    main()
