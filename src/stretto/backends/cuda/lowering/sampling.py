"""Lowering the `Sample` op."""

from stretto.backends.cuda.kernels.sample import ENTRY_BYTES, SampleRows, list_entries
from stretto.backends.cuda.lowering.builder import Builder, Job, JobBuilder
from stretto.backends.gpu.arrays import Scratch, padded
from stretto.graph.ops import Sample


def sample(builder: Builder, op: Sample) -> Job:
    """The job that samples each logits row. It also leaves the tokens where a burst reads them."""
    job = JobBuilder(builder)
    vocab_size = op.logits.width
    rows = builder.limits.logits_rows
    kernel = SampleRows(
        vocab_size,
        logits=job.read(builder.result(op.logits)),
        adjusted=job.write(Scratch(4 * padded(vocab_size), rows)),
        lists=job.write(Scratch(ENTRY_BYTES * list_entries(vocab_size), rows)),
        output=job.output(op, has_whole_blocks=False),
        sampled_tokens=job.write(builder.sampled_tokens),
    )
    return job.job(kernel, lambda shape: (shape.logits_rows, 1, 1))
