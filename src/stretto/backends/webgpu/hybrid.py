"""Experts in device slots that are backed by RAM.

In a small step the experts that have a slot run on the GPU while the CPU computes the others, and
only a share of those is uploaded. In a large step all are uploaded, in waves, each once.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from stretto.backends.cpu.program import CpuProgram
from stretto.backends.residency import Residency
from stretto.backends.webgpu.device import GpuContext
from stretto.backends.webgpu.kernels.experts import ABSENT, ON_HOST, Mixture
from stretto.backends.webgpu.lowering import HOST_ROWS
from stretto.backends.webgpu.workspace import Workspace
from stretto.graph.experts import SKIPPED, Experts, Traffic
from stretto.graph.ops import Input, Rows
from stretto.graph.program import Graph
from stretto.graph.step import Limits, Span
from stretto.jit.pool import ThreadPool
from stretto.jit.targets import Target
from stretto.memory.experts import ExpertSlots

HOST_LIMITS = Limits(HOST_ROWS, 0, HOST_ROWS, {})


def host_graph(op: Experts) -> Graph:
    x, route = Input(op.x.width), op.route.with_inputs(lambda each: Input(each.width))
    return Graph({"y": replace(op, x=x, route=route)}, {"x": x, "route": route})


class HybridLayer:
    def __init__(
        self,
        mixture: Mixture,
        device: GpuContext,
        host: CpuProgram,  # of its `host_graph`
        prior: Sequence[float],
        residency: Residency,
        traffic: Traffic,
    ) -> None:
        self.mixture, self.host, self._device, self._traffic = mixture, host, device, traffic
        self._experts, self._fraction, self._credit = (
            mixture.op.route.routing.experts,
            residency.upload_share,
            0.0,
        )
        self._policy = ExpertSlots(
            mixture.count, prior or [0.0] * self._experts, adapts=residency.adapts
        )
        self._seeds = (
            self._policy.ranked(range(self._experts)[::-1])[::-1][: mixture.count] if prior else []
        )

    def seed(self, space: Workspace) -> None:
        self._upload(space, self._seeds)

    def _upload(
        self, space: Workspace, experts: Sequence[int], busy: Sequence[int] = ()
    ) -> list[int]:
        admitted = self._policy.admit(experts, set(busy))
        for expert in admitted:
            slot = self._policy.slot_of[expert]
            for (_, panels), pieces in zip(
                self.host.layers[0].places(expert), self.mixture.slots, strict=True
            ):
                piece, array = next(each for each in pieces if slot < each[0].first + each[0].count)
                self._device.write(space[array], panels, (slot - piece.first) * len(panels))
                self._traffic.bytes_read += len(panels)
        return admitted

    def run(
        self, space: Workspace, routes: Rows, x: Rows | None, run_wave: Callable[[], object]
    ) -> None:
        """`x` is given if the CPU may take part. What is left to do is the weighing."""
        chosen = routes[:, : routes.shape[1] // 2]
        uses, policy = Counter(chosen.astype(int).ravel().tolist()), self._policy
        del uses[SKIPPED]
        policy.note(uses, len(routes))
        ready = [expert for expert in uses if expert in policy.slot_of]
        missing = policy.ranked(uses.keys() - policy.slot_of.keys())  # so the most used stay
        self._traffic.hits += len(ready)
        self._traffic.misses += len(missing)
        on_host: list[int] = []
        if x is not None:
            # What is left of a share adds up, so that even single misses are uploaded in time.
            count, self._credit = divmod(self._credit + self._fraction * len(missing), 1)
            room = self.mixture.count - len(ready)
            free = self.mixture.count - len(policy.slot_of) if self._fraction else 0
            cut = len(missing) - min(max(int(count), free), room, len(missing))
            on_host, missing = missing[:cut], missing[cut:]
        while True:
            admitted = self._upload(space, missing[: self.mixture.count - len(ready)], ready)
            slots = np.full(self._experts, ABSENT, np.int32)
            slots[on_host] = ON_HOST
            slots[ready + admitted] = [policy.slot_of[expert] for expert in ready + admitted]
            self._device.write(space[self.mixture.slot_of], slots)
            if ready or admitted:
                run_wave()
            ready, missing = [], missing[len(admitted) :]
            if not missing:
                break
        if on_host and x is not None and self.mixture.from_host:
            own = routes.copy()
            own[:, : chosen.shape[1]] = np.where(np.isin(chosen, on_host), chosen, SKIPPED)
            y = self.host.run([Span([0] * len(x), 0, {}, {})], {"x": x, "route": own})["y"]
            self._device.write(space[self.mixture.from_host], y)


def host_programs(
    mixtures: Sequence[Mixture], target: Target, pool: ThreadPool, residency: Residency
) -> list[CpuProgram]:
    programs: list[CpuProgram] = []
    try:
        for mixture in mixtures:
            programs.append(
                CpuProgram(host_graph(mixture.op), HOST_LIMITS, target, pool, residency.holding_all)
            )
    except BaseException:
        for program in programs:
            program.close()
        raise
    return programs
