"""The stages of a graph, on whatever devices, as one program."""

from collections import ChainMap, Counter
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import astuple
from typing import cast

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import StrettoError
from stretto.graph.experts import Traffic
from stretto.graph.ops import Rows
from stretto.graph.program import Program
from stretto.graph.step import Kept, Step, Window


class Pipeline:
    """A page's bytes are those of each stage, side by side."""

    def __init__(self, stages: Sequence[Program]) -> None:
        self.stages = stages
        self.failed: dict[int, StrettoError] = {}
        self.page_bytes = dict(
            sum((Counter(each.page_bytes) for each in stages), Counter[Window]())
        )

    @property
    def traffic(self) -> Traffic:
        return Traffic(
            *map(sum, zip(*(astuple(each.traffic) for each in self.stages), strict=True))
        )

    def run(self, step: Step, inputs: Mapping[str, Rows] | None = None) -> Mapping[str, Rows]:
        outputs, self.failed = ChainMap[str, Rows](), {}
        for stage in self.stages:
            given = outputs.new_child(dict(inputs or {}))
            outputs.maps.append(cast(MutableMapping[str, Rows], stage.run(step, given)))
            self.failed |= stage.failed
        return outputs

    def keep(self, kept: Kept) -> None:
        for stage in self.stages:
            stage.keep(kept)

    def read_page(self, window: Window, page: int) -> NDArray[np.uint8]:
        return np.concatenate(
            [s.read_page(window, page) for s in self.stages if window in s.page_bytes]
        )

    def write_page(self, window: Window, page: int, data: NDArray[np.uint8]) -> None:
        for stage in self.stages:
            if size := stage.page_bytes.get(window):
                stage.write_page(window, page, data[:size])
                data = data[size:]

    def close(self) -> None:
        for stage in self.stages:
            stage.close()
