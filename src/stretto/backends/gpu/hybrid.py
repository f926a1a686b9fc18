"""The hybrid expert cache: a GPU has slots for some of a layer's experts, and RAM has them all.

In a small step, the experts that have a slot run on the GPU while the CPU computes the others. Only
a share of the missing ones is uploaded. In a large step every missing expert is uploaded, once, in
as many waves as the slots require.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from stretto.backends.cpu import program as cpu
from stretto.backends.footprint import Footprint
from stretto.backends.gpu.driver import Bytes, Driver, Upload
from stretto.backends.gpu.lowered import ABSENT, ON_HOST, Job, Mixture
from stretto.backends.gpu.workspace import Workspace
from stretto.backends.interface import LoadOptions
from stretto.backends.residency import RESIDENT, Residency
from stretto.graph.experts import SKIPPED, Experts, Traffic
from stretto.graph.ops import Input, Rows
from stretto.graph.program import Graph
from stretto.graph.step import Limits, Span
from stretto.jit.targets import Target
from stretto.memory.experts import ExpertSlots

# The most rows of a step in which the CPU takes part. In larger steps, every expert is used often
# enough to be worth its upload.
MAX_CPU_ROWS = 32
_CPU_LIMITS = Limits(MAX_CPU_ROWS, 0, MAX_CPU_ROWS, {})


def _cpu_graph(op: Experts) -> Graph:
    """The layer's experts alone, with their input and their routes given from outside."""
    x = Input(op.x.width)
    route = op.route.with_inputs(lambda each: Input(each.width))
    return Graph({"y": replace(op, x=x, route=route)}, {"x": x, "route": route})


def cpu_footprint(mixtures: Sequence[Mixture[Job]], target: Target) -> Footprint:
    """The RAM that the hybrid layers among these need. It does not depend on the GPU's slots."""
    parts = [(_cpu_graph(each.op), _CPU_LIMITS, RESIDENT) for each in mixtures if each.is_hybrid]
    return replace(sum(cpu.footprint(parts, target), Footprint()), slot_bytes=0)


class HybridLayer:
    """The expert cache of one layer. `prior` is its row of the expert profile, if there is one."""

    def __init__(
        self,
        mixture: Mixture[Job],
        driver: Driver,
        prior: Sequence[float],
        residency: Residency,
        options: LoadOptions,
        traffic: Traffic,
    ) -> None:
        self.mixture = mixture
        self._driver = driver
        self._traffic = traffic
        self._expert_count = mixture.op.route.routing.experts
        self._upload_share = residency.upload_share
        self._upload_credit = 0.0
        self._has_prior = bool(prior)
        self._slots = ExpertSlots(
            mixture.count, prior or [0.0] * self._expert_count, adapts=residency.adapts
        )
        self._on_cpu = cpu.CpuProgram(
            _cpu_graph(mixture.op), _CPU_LIMITS, options.target, options.pool, residency.holding_all
        )
        (in_ram,) = self._on_cpu.layers
        load = mixture.load_host_experts
        self._host_experts = load(in_ram, options) if load else None
        driver.pin(in_ram.memory)

    def preload(self, workspace: Workspace) -> None:
        """Fill the slots with the experts that the profile ranks highest."""
        if self._has_prior:
            # Reversing twice puts the most used first, and breaks ties by the lower index.
            best_first = self._slots.ranked(reversed(range(self._expert_count)))[::-1]
            _, uploads = self._admit(workspace, best_first[: self.mixture.count])
            self._driver.upload(uploads, lambda: None)

    def run(
        self,
        workspace: Workspace,
        routes: Rows,
        inputs: Sequence[Bytes],
        run_wave: Callable[[], object],
    ) -> None:
        """Run every expert that the routes choose, which leaves only their weighted sum to do.

        A row of `routes` holds its experts and then their weights. If the CPU may take part,
        `inputs` has the bytes of the mixture's `host_inputs`. `run_wave` submits the matmuls of
        the experts that have a slot.
        """
        ranks = routes.shape[1] // 2
        uses = Counter(routes[:, :ranks].astype(int).ravel().tolist())
        del uses[SKIPPED]
        self._slots.note(uses, len(routes))
        resident = [expert for expert in uses if expert in self._slots.slot_of]
        # The most used come last, so that they are the ones uploaded and the ones that stay.
        missing = self._slots.ranked(uses.keys() - self._slots.slot_of.keys())
        self._traffic.hits += len(resident)
        self._traffic.misses += len(missing)

        on_cpu: list[int] = []
        if inputs:
            cpu_count = len(missing) - self._upload_count(len(resident), len(missing))
            on_cpu = missing[:cpu_count]
            missing = missing[cpu_count:]
        self._run_waves(workspace, resident, missing, on_cpu, run_wave)
        if on_cpu:
            self._run_on_cpu(workspace, routes, inputs, on_cpu)

    def _upload_count(self, resident: int, missing: int) -> int:
        """How many of a small step's missing experts to upload."""
        # The fraction that is left over is carried on, so even single misses are uploaded in time.
        credit = self._upload_credit + self._upload_share * missing
        earned, self._upload_credit = divmod(credit, 1)
        count = int(earned)
        if self._upload_share:
            empty_slots = self.mixture.count - len(self._slots.slot_of)
            count = max(count, empty_slots)
        return min(count, self.mixture.count - resident, missing)

    def _run_waves(
        self,
        workspace: Workspace,
        resident: list[int],
        missing: list[int],
        on_cpu: list[int],
        run_wave: Callable[[], object],
    ) -> None:
        """The first wave has the resident experts, and each has as many missing ones as fit.

        If the driver can, the resident experts run by themselves, during the first upload.
        """

        def run(wave: list[int]) -> None:
            slot_of = np.full(self._expert_count, ABSENT, np.int32)
            slot_of[on_cpu] = ON_HOST
            slot_of[wave] = [self._slots.slot_of[expert] for expert in wave]
            self._driver.write(workspace[self.mixture.slot_of], slot_of)
            if wave:
                run_wave()

        while True:
            room = self.mixture.count - len(resident)
            uploaded, uploads = self._admit(workspace, missing[:room], busy=resident)
            if uploads and resident and self._driver.overlaps_uploads:
                self._driver.upload(uploads, partial(run, resident))
                resident = []
            elif uploads:
                self._driver.upload(uploads, lambda: None)
            run(resident + uploaded)
            resident = []
            missing = missing[len(uploaded) :]
            if not missing:
                return

    def _admit(
        self, workspace: Workspace, experts: Sequence[int], busy: Sequence[int] = ()
    ) -> tuple[list[int], list[Upload]]:
        """Give slots to the experts that fit without evicting a busy one, with their uploads."""
        uploads = []
        admitted = self._slots.admit(experts, set(busy))
        for expert in admitted:
            slot = self._slots.slot_of[expert]
            matrices = self._on_cpu.layers[0].places(expert)
            for (_, panels), pieces in zip(matrices, self.mixture.slots, strict=True):
                for piece, array in pieces:
                    if piece.first <= slot < piece.first + piece.count:
                        offset = (slot - piece.first) * len(panels)
                        uploads.append(Upload(workspace[array], panels, offset))
                self._traffic.bytes_read += len(panels)
        return admitted, uploads

    def _run_on_cpu(
        self, workspace: Workspace, routes: Rows, inputs: Sequence[Bytes], experts: list[int]
    ) -> None:
        """Compute these experts while the GPU runs the others, and upload their results."""
        assert self.mixture.from_host
        if self._host_experts:
            for data, offset in self._host_experts.run(routes, inputs, experts):
                self._driver.write(workspace[self.mixture.from_host], data, offset)
            return
        x = inputs[0].view(np.float32).reshape(len(routes), -1)[:, : self.mixture.op.x.width]
        cpu_routes = routes.copy()
        chosen = cpu_routes[:, : routes.shape[1] // 2]
        chosen[~np.isin(chosen, experts)] = SKIPPED
        step = [Span([0] * len(x), 0, {}, {})]
        outputs = self._on_cpu.run(step, {"x": x, "route": cpu_routes})
        self._driver.write(workspace[self.mixture.from_host], outputs["y"])

    def close(self) -> None:
        self._driver.unpin(self._on_cpu.layers[0].memory)
        if self._host_experts:
            self._host_experts.close()
        self._on_cpu.close()
