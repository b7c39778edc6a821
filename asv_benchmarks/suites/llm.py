"""A language model's prompts, single tokens, batches and loading."""

from pathlib import Path

from numbamm.llm import LanguageModel

from .llm_models import SHAPES, write_random_model

_MIXTURES = "q4_0", "q4_k_m"


class Models:
    params = list(SHAPES), _MIXTURES
    param_names = "shape", "mixture"
    timeout = 600
    repeat, rounds = 3, 1

    def setup_cache(self) -> None:
        for shape in SHAPES:
            for mixture in _MIXTURES:
                write_random_model(Path(f"{shape}-{mixture}.gguf"), shape, mixture)

    def setup(self, shape: str, mixture: str) -> None:
        self.model = LanguageModel.load(f"{shape}-{mixture}.gguf")
        self.time_prompt_of_512()
        self.time_16_tokens()
        self.time_16_steps_of_8()

    def time_prompt_of_512(self, *_: object) -> None:
        self.model.start().feed(range(512))

    def time_16_tokens(self, *_: object) -> None:
        sequence = self.model.start()
        for token in range(16):
            sequence.feed([token])

    def time_16_steps_of_8(self, *_: object) -> None:
        sequences = [self.model.start() for _ in range(8)]
        for token in range(16):
            self.model.step(sequences, range(token, token + 8))

    def time_load(self, shape: str, mixture: str) -> None:
        LanguageModel.load(f"{shape}-{mixture}.gguf")

    def peakmem_prompt_of_512(self, *_: object) -> None:
        self.time_prompt_of_512()
