"""The kernels with which a drafter takes several steps in one native call. See cpu/chains.py."""

from dataclasses import dataclass

from stretto.graph.sampling import Slot
from stretto.jit.flow import loop, when
from stretto.jit.kernel import Frame, Kernel
from stretto.jit.values import Value, f32, i32, i64


@dataclass(frozen=True)
class ListedTiles:
    """Runs another kernel on only the tiles that the argument `listed_tiles` names."""

    kernel: Kernel

    def trace(self, tile: Value, frame: Frame) -> None:
        self.kernel.trace(frame.pointer("listed_tiles", i32)[tile].to(i64), frame)


@dataclass(frozen=True)
class Feed:
    """Saves a step's sample, and opens the next step with its token if the chain is likely enough.

    A step is closed while all its tasks have zero units.
    """

    def trace(self, tile: Value, frame: Frame) -> None:
        def copy(source: str, destination: str, count: Value | int) -> None:
            for word in loop(count):
                frame.pointer(destination, i32)[word] = frame.pointer(source, i32)[word]

        copy("sample", "saved_sample", Slot.WIDTH)
        sample = frame.pointer("sample", f32)
        chain_logprob = frame.pointer("chain_logprob", f32)
        chain_logprob[0] = chain_logprob[0] + sample[Slot.LOGPROB]
        is_likely = chain_logprob[0] >= frame.pointer("min_logprob", f32)[0]
        with when((sample[Slot.TOKEN] >= 0.0) & is_likely):
            frame.pointer("tokens", i32)[0] = sample[Slot.TOKEN].to(i32)
            copy("features_out", "features_in", frame.integer("features_width"))
            for counter in loop(frame.integer("counters")):
                frame.pointer("units", i64)[counter] = frame.pointer("planned_units", i64)[counter]
