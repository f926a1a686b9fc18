"""A model's vision tower at run time. Its weights are loaded at the first picture."""

import hashlib
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.program import CpuProgram
from stretto.base.errors import ModelError
from stretto.engine.pictures import Encoding, PromptPicture
from stretto.graph.sampling import SamplingParams
from stretto.graph.step import Placeholder, Span
from stretto.jit.targets import Target
from stretto.models.towers.tower import Layout, Tile
from stretto.planning.towers import TowerPlan
from stretto.runtime.host import Host

if TYPE_CHECKING:
    from stretto.images.decoding import Picture

_NO_SAMPLING = SamplingParams()
_RESIZE_POLL_SECONDS = 0.01


class Vision:
    """Makes the engine's pictures, and encodes them when the engine's thread asks."""

    def __init__(self, plan: TowerPlan, target: Target, threads: int, host: Host) -> None:
        self.tower = plan.tower
        self._plan = plan
        self._target = target
        self._threads = threads
        self._host = host
        self._resources = ExitStack()
        self._resizer = self._resources.enter_context(ThreadPoolExecutor(1, "stretto-picture"))
        # The picture whose tiles are being encoded, with its pixels at each size of its layout.
        self._resized: tuple[Picture, list[NDArray[np.uint8]]] | None = None

    @property
    def is_loaded(self) -> bool:
        return "_program" in vars(self)

    def prompt_picture(
        self, picture: "Picture", layout: Layout, tile: Tile, start: int
    ) -> PromptPicture:
        """One tile of a picture, at the position `start` of a prompt."""
        sizes = [tuple(size) for size in layout.sizes]
        cut = repr((sizes, tuple(tile.grid), tile.size_index, tile.left, tile.top))
        digest = hashlib.sha256(self.tower.digest + picture.digest + cut.encode()).digest()
        is_bidirectional = self._plan.uncut_rows > 0
        placeholder = Placeholder(
            start, tile.grid.height, tile.grid.width, digest, is_bidirectional
        )
        return PromptPicture(placeholder, partial(self._encode, picture, layout, tile))

    @cached_property
    def _program(self) -> CpuProgram:
        with ExitStack() as resources:
            pool = resources.enter_context(self._host.thread_pool(self._threads))
            try:
                program = CpuProgram(self.tower.graph, self._plan.limits, self._target, pool)
            except MemoryError as error:
                raise ModelError(f"the vision tower does not fit in memory: {error}") from error
            resources.callback(program.close)
            self._resources.push(resources.pop_all())
        return program

    def _resize(
        self, picture: "Picture", layout: Layout
    ) -> Generator[None, None, list[NDArray[np.uint8]]]:
        """Decode and resize on another thread, and yield until that is done.

        It can take seconds, with the wait for any other picture that is being decoded.
        """
        resizing = self._resizer.submit(picture.resized, layout.sizes, self.tower.resampling)
        try:
            while wait([resizing], _RESIZE_POLL_SECONDS).not_done:
                yield
        finally:
            resizing.cancel()  # Its request may have ended before it began.
        return resizing.result()

    def _encode(self, picture: "Picture", layout: Layout, tile: Tile) -> Encoding:
        program = self._program
        if self._resized is None or self._resized[0] is not picture:
            pixels = yield from self._resize(picture, layout)
            self._resized = (picture, pixels)
        inputs = self.tower.tile_inputs(self._resized[1][tile.size_index], tile)
        patches = len(inputs["patches"])
        merged = self.tower.merge**2
        token_ends = dict.fromkeys(range(merged - 1, patches, merged), _NO_SAMPLING)
        pages = {kind: range(count) for kind, count in self._plan.limits.pages.items()}
        span = Span([0] * patches, 0, pages, token_ends)
        yield from program.run_in_pieces([span], inputs, tasks=1)
        embeddings = program.outputs()["embeddings"].copy()
        if not np.isfinite(embeddings).all():
            raise ModelError("the vision tower gave values that are not finite; it may be damaged")
        return embeddings

    def close(self) -> None:
        """Call it once the engine has stopped."""
        self._resized = None
        self._resources.close()
        self.tower.file.close()
