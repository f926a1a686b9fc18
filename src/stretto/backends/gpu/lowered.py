"""A graph after a GPU back end has lowered it to jobs, and the memory that those jobs need."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, Protocol, TypeVar

from stretto.backends.cpu.expert_cache import ExpertLayer
from stretto.backends.footprint import Footprint
from stretto.backends.gpu.arrays import Array, Scratch, Stored, Weights
from stretto.backends.gpu.driver import Bytes
from stretto.backends.interface import LoadOptions
from stretto.backends.layout.buffers import reuse_buffers
from stretto.graph.cache_kinds import STATE, CacheKind
from stretto.graph.experts import Experts
from stretto.graph.ops import Op, Rows
from stretto.graph.program import Graph
from stretto.graph.step import Limits

# The values of `Mixture.slot_of` for an expert that has no slot.
ABSENT = -1  # It does not run in this wave.
ON_HOST = -2  # The CPU computes it.


class Job(Protocol):
    """One kernel with the arrays that it uses. Only its own back end knows more about it."""

    @property
    def arrays(self) -> list[Array]: ...


JobT = TypeVar("JobT", bound=Job, covariant=True)


class HostExperts(Protocol):
    """A back end's own way to compute a hybrid layer's missing experts on the CPU."""

    def run(
        self, routes: Rows, inputs: Sequence[Bytes], experts: Sequence[int]
    ) -> list[tuple[Bytes, int]]:
        """From the bytes of `Mixture.host_inputs` to parts of `from_host`, with their offsets."""
        ...

    def close(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Mixture(Generic[JobT]):
    """The jobs and arrays of one mixture-of-experts layer.

    If it has fewer slots than experts, the host fills slots after `sorting`, and may then run
    `body` several times, in waves, before `weighing`.
    """

    op: Experts
    count: int  # of slots
    slot_of: Stored  # each expert's slot, `ABSENT` or `ON_HOST`
    slots: list[list[tuple[Weights, Array]]]  # for each of an expert's matrices, its buffers
    from_host: Scratch | None  # receives the results of the experts that ran on the CPU
    host_inputs: Sequence[Scratch]  # the layer's input, in the forms that the CPU reads
    # Without it, the CPU back end's kernels go from the f32 input to the experts' weighted sum.
    load_host_experts: Callable[[ExpertLayer, LoadOptions], HostExperts] | None = None
    sorting: JobT  # groups the rows by expert
    body: Sequence[JobT]  # the experts' matmuls
    weighing: JobT  # adds up each row's experts

    @property
    def jobs(self) -> list[JobT]:
        return [self.sorting, *self.body, self.weighing]

    @property
    def is_hybrid(self) -> bool:
        """Whether some of its experts are only in RAM."""
        return self.from_host is not None

    @property
    def slot_bytes(self) -> int:
        first_pieces = (pieces[0][0] for pieces in self.slots)
        return sum(weights.size // weights.count for weights in first_pieces)


class PagedArray(NamedTuple):
    """One layer's share of every page of a cache kind."""

    array: Stored
    page_bytes: int


@dataclass(frozen=True, kw_only=True)
class LoweredGraph:
    """All that `GpuProgram` needs from a back end's lowering."""

    graph: Graph
    limits: Limits
    jobs: Sequence[Job]  # of a step, in order
    commit_jobs: Sequence[Job]  # that add the accepted paths of draft trees to the caches
    sources: Mapping[Job, Op]  # the op behind each job, except for jobs that merge several
    results: Mapping[Op, Scratch]  # of the ops that have not been fused into others
    sampled_tokens: Stored  # the token that each logits row sampled last
    overflow: Stored  # one word, which a kernel sets when f16 overflows
    table_kinds: Sequence[CacheKind]  # the page tables in a span's record, in order
    pages: Mapping[CacheKind, Sequence[PagedArray]]
    mixtures: Sequence[Mixture[Job]]

    @property
    def page_bytes(self) -> dict[CacheKind, int]:
        return {
            kind: sum(each.page_bytes for each in arrays) for kind, arrays in self.pages.items()
        }

    @property
    def arrays(self) -> list[Array]:
        """Every array that it uses, once each."""
        bound = [array for job in (*self.jobs, *self.commit_jobs) for array in job.arrays]
        others: list[Array] = [*self.results.values(), self.sampled_tokens, self.overflow]
        return list(dict.fromkeys([*bound, *others]))

    @cached_property
    def scratch_owners(self) -> dict[Scratch, Scratch]:
        """For each scratch array, the one whose buffer it uses, which may be itself."""
        owners = {
            array: array for array in self.arrays if isinstance(array, Scratch) and array.lasting
        }
        return owners | reuse_buffers(map(_temporaries, self.jobs), _size_class)

    def footprint(self, shared: Collection[Array]) -> Footprint:
        """The GPU memory that it needs, if another program has allocated the `shared` arrays."""
        lasting = [
            array.size
            for array in self.arrays
            if not isinstance(array, Scratch) and array not in shared
        ]
        scratch = [owner.size(self.limits.rows) for owner in set(self.scratch_owners.values())]
        pools = {kind: size * self.limits.pages[kind] for kind, size in self.page_bytes.items()}
        cache = sum(pools.values())
        return Footprint(
            weights=sum(lasting) - cache,
            cache=cache,
            workspace=sum(scratch),
            page_bytes=self.page_bytes,
            slot_bytes=sum(mixture.slot_bytes for mixture in self.mixtures),
            states=pools.get(STATE, 0),
            largest_buffer=max(lasting + scratch),
        )


def _temporaries(job: Job) -> list[Scratch]:
    return [array for array in job.arrays if isinstance(array, Scratch) and not array.lasting]


def _size_class(array: Scratch) -> tuple[int, ...]:
    """Arrays of one class have the same size for every number of rows."""
    return array.row_bytes, array.max_rows, array.min_rows
