"""Time and peak memory of searching a quantized index, and of growing one."""

import numbamm as nmm

from .selection_inputs import gaussian

ROWS, WIDTH = 100_000, 384


class Search:
    params = ("q4_0", "q8_0"), (1, 1000)
    param_names = "format", "queries"

    def setup(self, format: str, queries: int) -> None:
        self.index = nmm.quantize(gaussian(ROWS * WIDTH).reshape(ROWS, WIDTH), format)
        self.queries = gaussian(queries * WIDTH, 1).reshape(queries, WIDTH)
        self.time_top_10()

    def time_top_10(self, *_: object) -> None:
        nmm.qmatmul_top_k(self.queries, self.index, 10)

    def peakmem_top_10(self, *_: object) -> None:
        self.time_top_10()

    def time_append(self, _: str, queries: int) -> None:
        nmm.concatenate([self.index, self.index[3 : 3 + queries]])
