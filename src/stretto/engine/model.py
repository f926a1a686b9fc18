"""A loaded model: its plan, tokenizer and template, wired to a program and an engine."""

import atexit
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stretto.backends.cpu.program import CpuProgram
from stretto.base.errors import ContextError, InputError, ModelError
from stretto.base.settings import Options, Settings
from stretto.engine.loop import Engine
from stretto.engine.plan import approve, make_plan
from stretto.engine.request import Request
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import open_model
from stretto.graph.ops import Rows
from stretto.text.template import ChatTemplate
from stretto.text.tokenizer import Tokenizer

_RECOMMENDED = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
}


def recommended_options(metadata: Metadata) -> Options:
    """The defaults, with the sampling that the model's makers recommend where it is valid."""
    options = Options()
    for key, name in _RECOMMENDED.items():
        with suppress(InputError):
            options = options.changed({name: metadata.get(f"general.sampling.{key}")})
    return options


class Model:
    def __init__(self, path: Path, settings: Settings, defaults: Mapping[str, Any]) -> None:
        self.file, self.settings = open_model(path), settings
        self.plan = plan = make_plan(self.file, settings)
        approve(plan, self.file)
        self.defaults = recommended_options(self.file.metadata).changed(defaults)
        self.tokenizer = Tokenizer(self.file.metadata, plan.graph.vocabulary)
        if self.tokenizer.size > plan.graph.vocabulary:
            raise ModelError(
                f"{path} has {self.tokenizer.size} tokens but {plan.graph.vocabulary} embeddings"
            )
        self.template = ChatTemplate(self.tokenizer.vocabulary)
        try:
            program = CpuProgram(plan.graph, plan.limits, plan.target, plan.threads)
        except MemoryError as error:
            raise ModelError(f"{path.name} does not fit in memory: {error}") from error
        self.engine = Engine(program, plan.limits, self.tokenizer, settings.parallel)
        atexit.register(self.close)  # before the interpreter unloads the kernels

    def prompt(self, prompt: str | Sequence[int]) -> Sequence[int]:
        if not isinstance(prompt, str):
            return prompt
        context = self.plan.limits.context
        if len(prompt) > context * self.tokenizer.vocabulary.longest:  # not worth tokenising
            raise ContextError(
                f"the prompt has {len(prompt)} characters and the context holds {context} tokens; "
                "shorten the prompt or raise --ctx-size",
                "prompt",
            )
        return self.tokenizer.encode_prompt(prompt)

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]]) -> Sequence[int]:
        return self.prompt(self.template.render(messages))

    def logits(self, ids: Sequence[int], first: int = 0) -> NDArray[np.float32]:
        """For each position from `first` on, the prediction of the token after it."""
        options = Options(max_tokens=0, temperature=0)
        self.engine.check(Request(ids, options))
        result = np.empty((len(ids) - first, self.tokenizer.size), np.float32)

        def keep(position: int, row: Rows) -> None:
            if position >= first:
                result[position - first] = row

        self.engine.complete(Request(ids, options, keep))
        return result

    def close(self) -> None:
        atexit.unregister(self.close)
        self.engine.close()
