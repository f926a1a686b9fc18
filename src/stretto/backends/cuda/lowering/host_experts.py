"""Running a hybrid layer's missing experts on the CPU, so that they give the GPU's bits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stretto.backends.cpu.expert_cache import ExpertLayer
from stretto.backends.cuda.kernels.host_experts import BatchField, HostMatmul, HostProjection
from stretto.backends.gpu.arrays import Scratch, padded
from stretto.backends.gpu.driver import Bytes
from stretto.backends.gpu.hybrid import MAX_CPU_ROWS
from stretto.backends.interface import LoadOptions
from stretto.backends.layout.panels import FloatPanels, panels_for
from stretto.graph.ops import Rows
from stretto.jit import memory
from stretto.jit.kernel import Argument
from stretto.jit.pool import Task, TaskList


class UpInput(NamedTuple):
    """The activations that a gate or up projection reads on the GPU."""

    array: Scratch
    epsilon: float | None


class HostExperts:
    """Two tasks on the thread pool: the gate and up projections, and then the down projection.

    `hidden` and `results` are the GPU's arrays, which have a row for each choice.
    """

    def __init__(
        self,
        inputs: Sequence[UpInput],
        hidden: Scratch,
        results: Scratch,
        layer: ExpertLayer,
        options: LoadOptions,
    ) -> None:
        self._op = op = layer.mixture.op
        self._layer = layer
        self._target = options.target
        self._ranks = ranks = op.route.routing.ranks
        self._batches = memory.allocate((op.route.routing.experts, len(BatchField)), np.int32)
        self._batch_count = np.zeros(1, np.int64)
        self._choices = memory.allocate(MAX_CPU_ROWS * ranks, np.int32)
        self._inputs = {each.array: _host_copy(each.array) for each in inputs}
        self._results = _host_copy(results).reshape(MAX_CPU_ROWS * ranks, -1)
        own_hidden = _host_copy(hidden)

        up_arguments: dict[str, Argument] = {"out": own_hidden}
        ups = [
            self._matmul(number, up_arguments, self._inputs[array], array.row_bytes, epsilon)
            for number, (array, epsilon) in enumerate(inputs)
        ]
        hidden_row_bytes = hidden.row_bytes // ranks
        down_arguments: dict[str, Argument] = {"out": self._results}
        down = self._matmul(len(ups), down_arguments, own_hidden, hidden_row_bytes, None)
        up_kernel = HostProjection(
            matmuls=tuple(ups),
            outputs=op.intermediate_size,
            function=op.function,
            limit=float(op.limit) if op.limit else None,
            choices_per_input=ranks,
            out_row_bytes=hidden_row_bytes,
            writes_int8=not isinstance(down.panels, FloatPanels),
        )
        down_kernel = HostProjection(
            matmuls=(down,),
            outputs=op.width,
            function=None,
            limit=None,
            choices_per_input=1,
            out_row_bytes=results.row_bytes // ranks,
            writes_int8=False,
        )
        tasks = [self._task(up_kernel, up_arguments), self._task(down_kernel, down_arguments)]
        self._tasks = TaskList(options.pool, tasks, options.target)

    def _matmul(
        self,
        number: int,
        arguments: dict[str, Argument],
        x: Bytes,
        row_bytes: int,
        epsilon: float | None,
    ) -> HostMatmul:
        """The matmul with an expert's matrix of this number. It adds its own `arguments`."""
        projection = (*self._op.ups, self._op.down)[number]
        matrix = projection.weights[0]
        arguments[f"x{number}"] = x
        if projection.bias is not None:
            padding = ((0, 0), (0, padded(matrix.rows) - matrix.rows))
            arguments[f"bias{number}"] = np.pad(projection.bias.astype(np.float32), padding)
        return HostMatmul(
            name=str(number),
            panels=panels_for(matrix.format, self._target),
            columns=matrix.columns,
            offset=self._layer.mixture.slots.offsets[number],
            row_bytes=row_bytes,
            epsilon=epsilon,
            has_bias=projection.bias is not None,
        )

    def _task(self, kernel: HostProjection, arguments: dict[str, Argument]) -> Task:
        shared: dict[str, Argument] = {
            "batches": self._batches,
            "choices": self._choices,
            "slots": self._layer.memory,
            "slot_bytes": self._layer.mixture.slots.slot_bytes,
        }
        return Task(kernel, arguments | shared, kernel.panels, self._batch_count)

    def run(
        self, routes: Rows, inputs: Sequence[Bytes], experts: Sequence[int]
    ) -> list[tuple[Bytes, int]]:
        for own, fetched in zip(self._inputs.values(), inputs, strict=True):
            own[: len(fetched)] = fetched
        choices_of: dict[int, list[int]] = {expert: [] for expert in experts}
        for choice, expert in enumerate(routes[:, : self._ranks].astype(int).ravel().tolist()):
            if expert in choices_of:
                choices_of[expert].append(choice)
        choices: list[int] = []
        for number, (expert, own_choices) in enumerate(choices_of.items()):
            slot = self._layer.policy.slot_of[expert]
            self._batches[number] = (expert, slot, len(choices), len(choices) + len(own_choices))
            choices += own_choices
        self._choices[: len(choices)] = choices
        self._batch_count[0] = len(choices_of)
        self._tasks.run()
        row_bytes = self._results.shape[1]
        return [(self._results[choice], choice * row_bytes) for choice in choices]

    def close(self) -> None:
        self._tasks.close()


def _host_copy(array: Scratch) -> Bytes:
    """Memory for as many of an array's rows as the CPU ever takes."""
    return memory.allocate(MAX_CPU_ROWS * array.row_bytes)
