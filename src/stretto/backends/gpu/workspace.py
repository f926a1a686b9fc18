"""A program's scratch buffers, and its jobs as dispatches that are bound to them."""

from collections.abc import Mapping, Sequence

from stretto.backends.gpu.arrays import Array, Scratch
from stretto.backends.gpu.driver import Buffer, Dispatch, Driver
from stretto.backends.gpu.lowered import Job, LoweredGraph
from stretto.backends.gpu.tables import Shape

_CACHED_SHAPES = 64  # The dispatches of about so many shapes of step are remembered.


class Workspace:
    """Scratch memory for steps of up to `rows` rows. Indexing it gives any array's buffer."""

    def __init__(
        self, driver: Driver, lowered: LoweredGraph, lasting: Mapping[Array, Buffer], rows: int
    ) -> None:
        self._driver = driver
        self._lasting = lasting
        self._owners = lowered.scratch_owners
        self._job_count = len(lowered.jobs) + len(lowered.commit_jobs)
        self._scratch = {
            owner: driver.allocate(owner.size(rows))
            for owner in dict.fromkeys(self._owners.values())
        }
        self.rebind()

    def __getitem__(self, array: Array) -> Buffer:
        if isinstance(array, Scratch):
            return self._scratch[self._owners[array]]
        return self._lasting[array]

    def rebind(self) -> None:
        """Forget all dispatches. It must be called when a lasting buffer has been replaced."""
        self.dispatch = self._driver.binder(self.__getitem__)
        self._cached: dict[tuple[int, Shape], list[Dispatch]] = {}
        self._cached_jobs = 0

    def dispatches(self, jobs: Sequence[Job], shape: Shape) -> list[Dispatch]:
        """The dispatches for a step of this shape.

        They are cached by the identity of `jobs`, so that list must live as long as the workspace.
        """
        key = (id(jobs), shape)
        if key not in self._cached:
            if self._cached_jobs > _CACHED_SHAPES * self._job_count:
                self._cached.clear()
                self._cached_jobs = 0
            bound = (self.dispatch(job, shape) for job in jobs)
            self._cached[key] = [dispatch for dispatch in bound if dispatch]
            self._cached_jobs += max(len(jobs), 1)
        return self._cached[key]

    def free(self) -> None:
        self.rebind()
        for buffer in self._scratch.values():
            self._driver.free(buffer)
        self._scratch.clear()
