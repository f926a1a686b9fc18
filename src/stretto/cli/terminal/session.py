"""A conversation in the terminal: its model, its messages and its settings."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from stretto.base.errors import InputError
from stretto.chat.chat_model import ChatModel
from stretto.chat.conversation import Conversation
from stretto.chat.grammars import Constraint
from stretto.chat.prepared import Prepared
from stretto.cli.starting import collector_paused
from stretto.cli.terminal.overrides import Overrides
from stretto.loading import load_chat_model

Message = dict[str, Any]

# The flags whose values belong to one model. Any other model is loaded without them.
_OF_ONE_MODEL = frozenset(
    {
        *("chat_template", "chat_template_file", "model_card", "moe_expert_profile"),
        *("model_draft", "mmproj", "lora", "lora_scaled", "lora_init_without_apply"),
    }
)


class Session:
    """What the next answer depends on. `keywords` are the command's flags for the model."""

    def __init__(
        self,
        name: str,
        keywords: Mapping[str, Any],
        *,
        system: str = "",
        is_raw: bool = False,
        schema: dict[str, Any] | None = None,
    ) -> None:
        self.name = name
        self.system = system
        self.is_raw = is_raw
        self.schema = schema
        self.overrides = Overrides()
        self.messages: list[Message] = []  # without the system prompt
        self.pictures: list[str] = []  # the data: URLs that go with the next question
        self.keywords = keywords
        self._first_name = name
        self._chat: ChatModel | None = None

    @property
    def chat(self) -> ChatModel:
        """The model, which is loaded on first use."""
        if self._chat is None:
            self._chat = self._load(self.name)
        return self._chat

    def flags_left_out(self, name: str) -> list[str]:
        """The flags of the command line that do not apply to this model."""
        if name == self._first_name:
            return []
        return sorted(key for key in _OF_ONE_MODEL if self.keywords.get(key))

    def switch_to(self, name: str) -> None:
        """Unload the model and load another. If that fails, the next use loads the old one."""
        self.close()
        with ExitStack() as on_error:
            chat = self._load(name)
            on_error.enter_context(closing(chat.model))
            self.check_can_chat(chat)
            on_error.pop_all()
        self._chat = chat
        self.name = name

    def check_can_chat(self, chat: ChatModel) -> None:
        """Raise now, and not after the first question, if the model has no chat template."""
        if not self.is_raw:
            chat.model.chat.render([{"role": "user", "content": "."}])

    def attach(self, paths: Sequence[Path]) -> None:
        """Add pictures to the next question, or none of them if one cannot be used."""
        from stretto.images.decoding import file_url

        self.pictures += [file_url(path) for path in paths]

    def check_can_see(self) -> None:
        if self.is_raw:
            raise InputError("a picture needs the chat template, so it cannot go with --raw")
        if not self.chat.model.sees_pictures:
            raise InputError(
                f"{self.name} cannot see pictures; use a vision model, or name its --mmproj"
            )

    def question(self, text: str) -> Message:
        """The user's message with this text and the attached pictures."""
        if not self.pictures:
            return {"role": "user", "content": text}
        self.check_can_see()
        parts: list[Any] = [{"type": "image_url", "image_url": {"url": u}} for u in self.pictures]
        return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}

    def with_system(self, messages: Sequence[Message]) -> list[Message]:
        opening = [{"role": "system", "content": self.system}] if self.system else []
        return [*opening, *messages]

    def prepare(self, messages: Sequence[Message]) -> Prepared:
        """The request for the answer that follows these messages."""
        constraint = None
        if self.schema is not None:
            constraint = Constraint("json_schema", self.schema, "json_schema")
        options = self.overrides.options()
        if self.is_raw:
            return self.chat.prepare_raw(["".join(map(text_of, messages))], options, constraint)[0]
        conversation = Conversation(
            self.with_system(messages),
            options,
            constraint=constraint,
            thinking=self.overrides.thinking(),
        )
        prepared = self.chat.prepare(conversation)
        self.chat.model.engine.check(prepared.request)
        return prepared

    def close(self) -> None:
        """Free the model. The conversation stays."""
        if self._chat is not None:
            model = self._chat.model
            self._chat = None
            model.close()

    def _load(self, name: str) -> ChatModel:
        left_out = self.flags_left_out(name)
        keywords = {key: value for key, value in self.keywords.items() if key not in left_out}
        with collector_paused():
            return load_chat_model(name, keywords)


def text_of(message: Message) -> str:
    """A message's text, with a word in place of each picture."""
    content = message["content"]
    if isinstance(content, str):
        return content
    return " ".join(part.get("text", "[picture]") for part in content)
