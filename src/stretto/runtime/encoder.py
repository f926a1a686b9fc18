"""A loaded encoder: an embedding model or a reranker that generates no text."""

import atexit
import logging
from contextlib import ExitStack, closing
from functools import partial

from stretto.backends.cpu.program import CpuProgram
from stretto.backends.interface import RAM
from stretto.base.errors import InputError, ModelError
from stretto.base.files import human_size
from stretto.base.settings import Settings
from stretto.formats.model_file import ModelFile
from stretto.planning.encoders import EncoderPlan, ignored_by_encoder, plan_encoder
from stretto.runtime.embedder import Embedder, run_packed
from stretto.runtime.host import Host
from stretto.runtime.packing import PackingRunner
from stretto.text.encoder_inputs import InputMaker
from stretto.text.wordpieces import open_tokenizer

log = logging.getLogger(__name__)


class Encoder:
    """Plans an encoder's file, which it then owns, and loads it on a Host."""

    def __init__(
        self, file: ModelFile, settings: Settings, host: Host, pooling: str | None = None
    ) -> None:
        self.file = file
        with ExitStack() as resources:
            resources.callback(file.close)
            self.tokenizer = open_tokenizer(file.metadata)
            plan = _plan_with_room(file, settings, host, pooling)
            self.plan = plan
            encoder = plan.encoder
            if self.tokenizer.size > encoder.graph.vocabulary:
                raise ModelError(f"{file.path} has more tokens than embeddings")
            for name in ignored_by_encoder(settings):
                flag = name.replace("_", "-")
                log.warning("--%s has no effect: %s is an encoder", flag, file.path.name)

            resources.enter_context(host.ledger.reserve(RAM, plan.footprint.total, plan.available))
            pool = resources.enter_context(host.thread_pool(plan.threads))
            try:
                program = CpuProgram(encoder.graph, plan.limits, plan.target, pool, plan.residency)
            except MemoryError as error:
                raise ModelError(f"{file.path.name} does not fit in memory: {error}") from error
            resources.callback(program.close)
            run_step = partial(run_packed, program, encoder, host.turns)
            runner = PackingRunner(run_step, encoder.width, settings.scheduler)
            resources.enter_context(closing(runner))
            maker = InputMaker(self.tokenizer, file.metadata, plan.limits.context)
            self.embedder = Embedder(
                self.name, maker, runner, encoder.width, reranks=encoder.is_reranker
            )
            self._resources = resources.pop_all()
        atexit.register(self.close)  # The runner must stop before the interpreter unloads kernels.

    @property
    def name(self) -> str:
        return self.file.metadata.text("general.name", "")[:80] or self.file.path.stem

    def refusal_to_generate(self, name: str) -> InputError:
        """The error for a chat or a completion. `name` is what the user calls the model."""
        kind = "a reranker" if self.embedder.reranks else "an embedding model"
        return InputError(f"{name} is {kind}, and generates no text; name a chat model", "model")

    def close(self) -> None:
        """Stop the runner, free the program, and give its bytes back to the Host."""
        atexit.unregister(self.close)
        self._resources.close()


def _plan_with_room(
    file: ModelFile, settings: Settings, host: Host, pooling: str | None
) -> EncoderPlan:
    """A plan that fits, after unloading as many of the Host's other models as that takes."""
    plan = plan_encoder(file, settings, host.ledger, pooling)
    could_fit = plan.fits or plan_encoder(file, settings, host.ledger.emptied(), pooling).fits
    while could_fit and not plan.fits and host.make_room():
        plan = plan_encoder(file, settings, host.ledger, pooling)
    if not plan.fits:
        raise ModelError(
            f"{file.path.name} needs {human_size(plan.footprint.total)} of memory, but only "
            f"{human_size(plan.available)} is free; lower --ctx-size, or use a smaller file"
        )
    return plan
