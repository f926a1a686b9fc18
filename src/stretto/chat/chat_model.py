"""From a conversation or a raw prompt to the engine's request and a parser for its answer."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile
from operator import eq
from typing import TYPE_CHECKING, Any

from stretto import models
from stretto.base.errors import ContextError, InputError
from stretto.base.options import Options
from stretto.base.pacing import Pause, never_pause
from stretto.chat.conversation import Conversation
from stretto.chat.grammars import Constraint, check_reply, with_grammar
from stretto.chat.model_card import read_card
from stretto.chat.pictures import encode_with_pictures, read, take_pictures
from stretto.chat.prepared import Prepared
from stretto.chat.settings import ChatSettings
from stretto.chat.thinking import Budgets, Thinking
from stretto.engine.constraints import Constraints
from stretto.engine.pictures import PromptPicture
from stretto.engine.request import Request
from stretto.runtime.model import Model
from stretto.text.escaping import unescape
from stretto.text.messages import SEEING_REMEDY
from stretto.text.picture_marks import mark, split_at_marks
from stretto.text.reply import Markers, Reply
from stretto.text.tools.markup import leading_space
from stretto.text.tools.tool import Tool

if TYPE_CHECKING:
    from stretto.images.decoding import Picture

# A model that writes in channels always reasons, at one of three levels. Other efforts are "high".
_CHANNEL_EFFORTS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium"}
# The most tokens that are counted or returned for one request, unless the context holds more.
MAX_TEXT_TOKENS = 1 << 20
# A prompt that is too long is counted this far beyond the context. Agents read its exact length
# from the error to decide how much to compact, and no more is needed for that.
_COUNTED_OVERFLOW = 1 << 17
_SYSTEM_ROLES = ("system", "developer")
# An earlier turn stands in for a history of ids. The template's text after it continues that.
_STAND_IN = "\ufffc"
_STAND_IN_TURNS = ({"role": "user", "content": "."}, {"role": "assistant", "content": _STAND_IN})


@dataclass(frozen=True)
class RenderedPrompt:
    """A conversation as the chat template writes it, with the caller's text escaped."""

    text: str
    is_reasoning: bool  # whether it ends in the middle of the model's reasoning
    pictures: "Sequence[Picture]" = ()  # whose marks stand in the text


class ChatModel:
    """A loaded model with its defaults for sampling, reasoning and the chat template."""

    def __init__(
        self, model: Model, settings: ChatSettings, sampling: Mapping[str, Any] | None = None
    ) -> None:
        """`sampling` holds the options that the user gave, which win over the model card's."""
        sampling = sampling or {}
        card = read_card(model.file.metadata.text("general.name", ""), settings.model_card)
        self.model = model
        self.defaults = model.defaults.changed(card.options()).changed(sampling)
        self._budgets = Budgets.choose(
            models.architecture(model.file),
            card,
            vars(settings) | {"max_tokens": sampling.get("max_tokens")},
        )
        self._card_closing = card.thinking_marker or ""
        self._budget_message = (
            settings.reasoning_budget_message or card.thinking_terminator_hint or ""
        )
        self._thinking = Thinking({"on": True, "off": False}.get(settings.reasoning))
        self._variables = dict(settings.chat_template_kwargs)
        if settings.reasoning_effort not in (None, "default"):
            self._variables.setdefault("reasoning_effort", settings.reasoning_effort)
        self._splits_reasoning = settings.reasoning_format != "none"

    @cached_property
    def _markers(self) -> Markers:
        """The template's markers, unless the model card names others."""
        markers = self.model.chat.markers
        closing = self._card_closing
        if closing and closing != markers.closing:
            return Markers(closing.replace("/", "", 1), closing)
        return markers

    @property
    def _spaced_opening(self) -> str:
        """The header of a message of reasoning, with the space that a header of text has."""
        return leading_space(self._markers.header) + self._markers.opening

    @property
    def _terminator(self) -> str:
        """The text that ends the reasoning by force when its budget is spent."""
        message = self._budget_message
        if self._markers.closing in message:
            return message
        if message[-1:].isspace():
            return message + self._markers.spaced_closing.lstrip()
        return message + self._markers.spaced_closing

    def prepare(self, conversation: Conversation, pause: Pause = never_pause) -> Prepared:
        """The request for the assistant's next turn. Long prompts and large schemas take time."""
        rendered = self.render(conversation, pause)
        prompt, pictures = self._encode_rendered(rendered, pause, conversation.history)
        tools = conversation.callable_tools()
        options = self.defaults.changed(conversation.options)
        terminator = self._terminator
        if not (tools or conversation.constraint):
            terminator += self._markers.answer
        is_limited = conversation.options.get("max_tokens") is not None
        budget, max_tokens = self._budgets.allot(
            conversation.thinking,
            default=self.defaults.max_tokens,
            requested=options.max_tokens if is_limited else None,
            room=self.model.plan.limits.context - len(prompt),
            closing=len(self.model.tokenizer.encode_continuation(terminator)),
        )
        options = options.changed({"max_tokens": max_tokens})
        if conversation.tools and not tools:
            options = self._without_calls(options)
        constraints = self._constraints(conversation, rendered, tools, pause)
        constraints = replace(constraints, budget=budget, terminator=terminator)
        pinned = self._preamble_length(conversation, prompt)
        has_markers = self._parses_markers(conversation, rendered, tools)
        new_reply = partial(
            Reply,
            constraints.markers if has_markers else self._markers.without_reasoning(),
            rendered.is_reasoning,
            self.model.chat.form if tools else None,
            tools,
        )
        request = Request(prompt, options, constraints, pinned=pinned, pictures=pictures)
        return Prepared(request, new_reply, _check(conversation.constraint, tools, self._markers))

    def prepare_raw(
        self,
        prompts: Sequence[str | Sequence[int]],
        options: Mapping[str, Any],
        constraint: Constraint | None = None,
        pause: Pause = never_pause,
    ) -> list[Prepared]:
        """Requests that continue texts or token ids, without the chat template."""
        matcher = None
        if constraint:
            matcher = constraint.compile(self.model, pause)
        shared_options = self.defaults.changed(options)
        batch = []
        for prompt in prompts:
            ids = self.encode(prompt, pause) if isinstance(prompt, str) else prompt
            request = Request(ids, shared_options, Constraints(matcher=matcher))
            self.model.engine.check(request)  # now, so that no more work is wasted on the others
            batch.append(Prepared(request, check=_check(constraint, ())))
        return batch

    def prepare_raw_pictures(
        self,
        pieces: Sequence[str | int],
        sources: Sequence[tuple[object, str]],
        options: Mapping[str, Any],
        constraint: Constraint | None = None,
        pause: Pause = never_pause,
    ) -> Prepared:
        """A request that continues texts and pictures, without the chat template.

        A number among the pieces is the index of a source, which comes with its field's name.
        """
        if not self.model.sees_pictures:
            field = sources[0][1]
            message = f"{field} is a picture, but this model reads only text; {SEEING_REMEDY}"
            raise InputError(message, field)
        text = "".join(piece if isinstance(piece, str) else mark(piece) for piece in pieces)
        ids, pictures = self._encode_rendered(
            RenderedPrompt(text, False, read(sources, pause)), pause
        )
        (raw,) = self.prepare_raw([ids], options, constraint, pause)
        return replace(raw, request=replace(raw.request, pictures=pictures))

    def _encode_rendered(
        self, rendered: RenderedPrompt, pause: Pause, after: Sequence[int] = ()
    ) -> tuple[list[int], list[PromptPicture]]:
        if not rendered.pictures:
            return self.encode(rendered.text, pause, after), []

        def encode(text: str, ids: list[int]) -> list[int]:
            return self.encode(text, pause, ids or after)

        return encode_with_pictures(self.model, rendered.text, rendered.pictures, encode)

    @property
    def most_counted_tokens(self) -> int:
        """The length at which tokenizing a prompt stops, since it is far too long."""
        return self.model.plan.limits.context + _COUNTED_OVERFLOW

    def encode(self, text: str, pause: Pause = never_pause, after: Sequence[int] = ()) -> list[int]:
        """The ids of a prompt, or of its rest `after` some ids. Control tokens in it are parsed."""
        limit = self.most_counted_tokens
        if after:
            ids = [*after, *self.model.tokenizer.encode(text, limit=limit, pause=pause)]
        else:
            ids = self.model.tokenizer.encode_prompt(text, limit=limit, pause=pause)
        if len(ids) > limit:
            size = f"{len(text)} characters (more than {limit} tokens)"
            raise ContextError(size, limit + 1, self.model.plan.limits.context)
        return ids

    @property
    def most_text_tokens(self) -> int:
        return max(MAX_TEXT_TOKENS, self.model.plan.limits.context)

    def check_count(self, ids: Sequence[int], field: str) -> None:
        """Refuse a text that was tokenized up to `most_text_tokens`, and has more."""
        if len(ids) > self.most_text_tokens:
            message = f"{field} has more than {self.most_text_tokens} tokens; send less at a time"
            raise InputError(message, field)

    def count_tokens(self, conversation: Conversation, pause: Pause = never_pause) -> int:
        """The length of the conversation's prompt, even if the context cannot hold it."""
        rendered = self.render(conversation, pause)
        tokenizer = self.model.tokenizer

        def encode(text: str, before: list[int]) -> list[int]:
            encoder = tokenizer.encode if before else tokenizer.encode_prompt
            ids = before + encoder(text, limit=self.most_text_tokens, pause=pause)
            self.check_count(ids, "messages")
            return ids

        if not rendered.pictures:
            return len(encode(rendered.text, []))
        return len(encode_with_pictures(self.model, rendered.text, rendered.pictures, encode)[0])

    def readable_prompt(
        self, conversation: Conversation, marker: str, pause: Pause = never_pause
    ) -> str:
        """The conversation's prompt as a person would read it, with `marker` for each picture."""
        pieces = split_at_marks(self.render(conversation, pause).text)
        return "".join(unescape(each) if isinstance(each, str) else marker for each in pieces)

    def render(self, conversation: Conversation, pause: Pause = never_pause) -> RenderedPrompt:
        """Apply the chat template, and add the start of the answer if the caller wrote one."""
        is_asked = conversation.thinking.enabled is not None
        thinking = conversation.thinking if is_asked else self._thinking
        escape = self.model.chat.escaper.escape
        variables = escape(self._thinking_variables(thinking))
        variables = self._variables | variables if is_asked else variables | self._variables
        variables |= escape(conversation.variables, pause)
        messages = conversation.messages
        pictures: list[Picture] = []
        slot = ""
        if self.model.vision:
            messages, pictures = take_pictures(messages, pause)
            slot = self.model.vision.tower.slot if pictures else ""
        if conversation.history:
            messages = [*_STAND_IN_TURNS, *messages]
        else:
            messages = self.model.preset.applied_to_messages(messages)
        tools = conversation.listed_tools()
        prompt, answer_start = self.model.chat.render(messages, tools, variables, pause, slot)
        if conversation.history:
            prompt = _after_stand_in(prompt)

        is_constrained = conversation.constraint or conversation.tool_choice == "required"
        if answer_start and is_constrained:
            message = "messages: a prefilled answer cannot also follow a grammar"
            raise InputError(message, "messages")
        opening = self._markers.opening
        closing = self._markers.closing
        is_tagged = self._markers.is_inline and not self._markers.header  # like <think>
        answer_opens = answer_start.lstrip().startswith(opening)
        if answer_start and prompt.rstrip().endswith(opening):
            # The template has opened the reasoning, but the caller decides how the answer starts.
            if answer_opens:
                prompt = prompt.rstrip().removesuffix(opening)
            elif is_tagged:
                prompt = f"{prompt}\n{closing}\n\n"
            else:
                prompt += closing
        if answer_start and not (answer_opens or self._markers.answer):
            prompt += self._markers.header
        is_open = answer_opens or prompt.rstrip().endswith(opening)
        is_wanted = variables.get("enable_thinking") is True and self.model.chat.reasons
        is_closed = prompt.rstrip().endswith(closing) and not self._markers.answer
        if is_constrained and is_wanted and not (is_open or is_closed):
            # The grammar would forbid the model to write it.
            prompt += f"{opening}\n" if is_tagged or self._markers.answer else self._spaced_opening
            is_open = True
        is_reasoning = is_open and closing not in answer_start
        return RenderedPrompt(prompt + answer_start, is_reasoning, pictures)

    def _thinking_variables(self, thinking: Thinking) -> dict[str, Any]:
        """The template's variables that switch reasoning on or off and set its effort."""
        if self._markers.answer:
            asked = "none" if thinking.enabled is False else thinking.effort
            effort = asked and _CHANNEL_EFFORTS.get(asked, "high")
        else:
            effort = self.model.chat.effort(thinking.effort)
        if effort is None and thinking.enabled and "reasoning_effort" in self._variables:
            effort = thinking.effort  # or the default effort would win over the request's
        variables = {
            "enable_thinking": thinking.enabled,
            "thinking": thinking.enabled,
            "reasoning_effort": effort,
        }
        return {name: value for name, value in variables.items() if value is not None}

    def _constraints(
        self,
        conversation: Conversation,
        rendered: RenderedPrompt,
        tools: Sequence[Tool],
        pause: Pause,
    ) -> Constraints:
        """The answer's grammar and markers, without its thinking budget."""
        markers = self._markers
        spelled = markers.spelled
        if tools:
            spelled += [*self.model.chat.form.openings, *self.model.chat.form.markers]
        constraints = Constraints(
            self.model.tokenizer.controls_in(spelled),
            markers=markers,
            is_reasoning=rendered.is_reasoning,
            is_answering=markers.has_begun_answer(rendered.text),
        )
        if not (tools or conversation.constraint):
            return constraints
        return with_grammar(
            constraints,
            self.model,
            conversation.constraint,
            tools,
            must_call=conversation.tool_choice == "required",
            parallel_calls=conversation.parallel_calls,
            pause=pause,
        )

    def _parses_markers(
        self, conversation: Conversation, rendered: RenderedPrompt, tools: Sequence[Tool]
    ) -> bool:
        """Whether the reply parser should look for reasoning and channel markers."""
        has_channels = bool(self._markers.answer)
        if conversation.constraint and not (rendered.is_reasoning or has_channels):
            return False  # The whole answer follows the grammar, so nothing in it is a marker.
        if has_channels and tools:
            return True  # The calls stand in channels of their own.
        return self._splits_reasoning and conversation.splits_reasoning

    def _without_calls(self, options: Options) -> Options:
        """Ban the token that opens a tool call, if one token does."""
        form = self.model.chat.form
        opening = self.model.tokenizer.encode_continuation(form.openings[0])
        if len(opening) != 1 or form.leads_answer:
            return options
        return options.changed({"logit_bias": {**options.logit_bias, opening[0]: -math.inf}})

    def _preamble_length(self, conversation: Conversation, prompt: Sequence[int]) -> int:
        """The tokens of the system prompt and tools, which stay in view under --fa-window."""
        if not self.model.settings.lossy.fa_window:
            return 0
        system = takewhile(lambda turn: turn["role"] in _SYSTEM_ROLES, conversation.messages)
        # The preamble is what the prompt shares with one that asks another question.
        messages = [*system, {"role": "user", "content": _STAND_IN}]
        other = replace(conversation, messages=messages, history=())
        tokens, _ = self._encode_rendered(self.render(other), never_pause)
        return sum(takewhile(bool, map(eq, prompt, tokens)))


def _check(
    constraint: Constraint | None, tools: Sequence[Tool], markers: Markers | None = None
) -> Callable[[Reply], None] | None:
    """The last check of an answer, if it has a format or tools that could need one."""
    if constraint or tools:
        return partial(check_reply, constraint=constraint, tools=tools, markers=markers)
    return None


def _after_stand_in(prompt: str) -> str:
    _, found, rest = prompt.partition(_STAND_IN)
    if not found:
        message = "context cannot be used, because the chat template drops earlier answers"
        raise InputError(message, "context")
    return rest
