"""Chat templates. They come from downloaded files, so they run in a sandbox, within limits."""

import json
import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import jinja2.visitor

from stretto.base.errors import InputError, ModelError, StrettoError
from stretto.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

MAX_CHARACTERS = 32 << 20
MAX_SECONDS = 5.0

_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_deadline: ContextVar[float] = ContextVar("deadline")


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**"))

    def call(self, /, *arguments: Any, **keywords: Any) -> Any:
        _check_time()
        return _bounded(super().call(*arguments, **keywords))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator != "+":
            sizes = [len(x) if isinstance(x, Sequence) else abs(x) for x in (left, right)]
            if sizes[0] * sizes[1] > MAX_CHARACTERS or (operator == "**" and sizes[1] > 64):
                raise _too_large()
        return _bounded(super().call_binop(context, operator, left, right))


class _Limiter(jinja2.visitor.NodeTransformer):
    """Sends each loop and each `~`, which the sandbox does not see, through a check."""

    def generic_visit(
        self, node: jinja2.nodes.Node, *arguments: Any, **keywords: Any
    ) -> jinja2.nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, jinja2.nodes.For):
            node.iter = jinja2.nodes.Filter(node.iter, "timed", [], [], None, None)
        if isinstance(node, jinja2.nodes.Concat):
            return jinja2.nodes.Filter(node, "bounded", [], [], None, None)
        return node


def _check_time() -> None:
    if time.monotonic() > _deadline.get(math.inf):
        raise ModelError(f"the model's chat template ran for more than {MAX_SECONDS:.0f} s")


def _timed(items: Any) -> Any:
    _check_time()
    return items


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list | tuple) and len(value) > MAX_CHARACTERS:
        raise _too_large()
    return value


class _GenerationTag(jinja2.ext.Extension):
    """Training tools mark the assistant's part with this tag, which renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _too_large() -> ModelError:
    return ModelError(f"the model's chat template made more than {MAX_CHARACTERS} characters")


def _refuse(message: str) -> NoReturn:
    raise InputError(
        f"the model's chat template refuses these messages: {message!s:.300}", "messages"
    )


def _to_json(value: Any, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _compiled(source: str, name: str) -> jinja2.Template:
    extensions = [jinja2.ext.loopcontrols, _GenerationTag]
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters |= {"tojson": _to_json, "timed": _timed, "bounded": _bounded}
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    try:
        tree = _Limiter().visit(sandbox.parse(source))
        return sandbox.from_string(tree.set_environment(sandbox).set_lineno(1))
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        raise ModelError(f"{name} does not parse: {error!s:.200}") from error


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary, source: str | None = None) -> None:
        """A `source` replaces the model's own template."""
        own = vocabulary.metadata.text("tokenizer.chat_template", "")
        self.source = _CHATML if source == "chatml" else source or own
        self._tokens = {
            f"{name}_token": "" if token is None else vocabulary.tokens[token]
            for name, token in (("bos", vocabulary.bos), ("eos", vocabulary.eos))
        }
        if source:
            self._template = _compiled(self.source, "the given chat template")

    @cached_property
    def _template(self) -> jinja2.Template:
        if not self.source:
            log.warning("this model has no chat template: using ChatML")
        return _compiled(self.source or _CHATML, "the model's chat template")

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt to which the assistant's next turn is the continuation."""
        variables = {"add_generation_prompt": True, **(variables or {})}
        variables |= {"messages": plain_messages(messages)} | ({"tools": tools} if tools else {})
        pieces, length = [], 0
        _deadline.set(time.monotonic() + MAX_SECONDS)
        try:
            for piece in self._template.generate(self._tokens | variables):
                pieces.append(piece)
                if (length := length + len(piece)) > MAX_CHARACTERS:
                    raise _too_large()
        except StrettoError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            _refuse(f"{type(error).__name__}: {error}")
        return "".join(pieces)


def plain_messages(messages: Any) -> list[dict[str, Any]]:
    """The messages as templates expect them: a known role, and content that is one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list of at least one message", "messages")
    return [_plain(message, f"messages[{n}]") for n, message in enumerate(messages)]


def _plain(message: Any, field: str) -> dict[str, Any]:
    roles = ("system", "developer", "user", "assistant", "tool")
    if not isinstance(message, Mapping) or message.get("role") not in roles:
        raise InputError(f"{field}.role must be one of {', '.join(roles)}", f"{field}.role")
    role = "system" if message["role"] == "developer" else message["role"]
    content = message.get("content")
    parts: list[Any] = content if isinstance(content, list) else [{"type": "text", "text": content}]
    if content is None and role in ("assistant", "tool"):
        parts = []
    for part in parts:
        if not (isinstance(part, Mapping) and isinstance(part.get("text"), str)):
            raise InputError(f"{field}.content must be text: no image or audio", f"{field}.content")
    given = {k: v for k, v in message.items() if v is not None and (v or k != "tool_calls")}
    return {**given, "role": role, "content": "\n".join(part["text"] for part in parts)}
