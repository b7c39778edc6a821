"""Time and peak memory of Kyutai's language models."""

from .moshi_models import CONFIGS, conversation, conversations, random_lm


class Steps:
    params = list(CONFIGS), ("empty", "full")
    param_names = "model", "cache"
    timeout = 600
    repeat, rounds, number = 1, 1, 10  # each repeat would build the model again

    def setup(self, model: str, cache: str) -> None:
        self.step = conversation(random_lm(model, "q4_k"), cache == "full")

    def time_step(self, *_: object) -> None:
        self.step()

    def peakmem_step(self, *_: object) -> None:
        self.step()


class Batches:
    timeout = 600
    repeat, rounds, number = 1, 1, 10

    def setup(self) -> None:
        self.step = conversations(random_lm("stt-1b", "q4_k"), 8)

    def time_8_streams(self) -> None:
        self.step()
