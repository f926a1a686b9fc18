"""The defaults that come with a model's name, and not with its file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stretto.base.settings import Settings
from stretto.formats.model_file import ModelFile
from stretto.models import trained_context

TEMPLATE_KEY = "tokenizer.chat_template"


@dataclass(frozen=True)
class Preset:
    """What an Ollama manifest adds to a model. Flags and requests win over all of it."""

    options: Mapping[str, Any] = field(default_factory=dict)  # of sampling, by Stretto's names
    context: int = 0  # the context length, or 0 for the usual one
    system: str = ""  # the system prompt of a conversation that begins with none
    messages: Sequence[Mapping[str, Any]] = ()  # that come before those of every conversation
    form: str | None = None  # the built-in chat template, if the file has no template of its own
    projector: Path | None = None  # the mmproj file
    adapters: Sequence[Path] = ()  # LoRA adapters, whose ids follow those of any flags
    notices: Sequence[str] = ()  # about what the manifest has and Stretto does not follow
    template_notice: str | None = None  # the same, unless the user gives a chat template

    def applied_to_file(self, file: ModelFile) -> ModelFile:
        if self.projector:
            file = replace(file, projector=self.projector)
        if not self.form or file.metadata.get(TEMPLATE_KEY):
            return file
        return replace(file, metadata=file.metadata.with_values({TEMPLATE_KEY: self.form}))

    def applied_to_settings(self, settings: Settings, file: ModelFile) -> Settings:
        """As in Ollama, a manifest's context is cut to the model's own."""
        if self.adapters:
            own = [(path, 1.0) for path in self.adapters]
            settings = settings.changed({"lora_scaled": [*settings.adapters.lora_scaled, *own]})
        if not self.context or settings.scheduler.ctx_size:
            return settings
        return settings.changed({"ctx_size": min(self.context, trained_context(file))})

    def applied_to_messages(self, messages: Any) -> Any:
        """Put the system prompt, or the conversation's own, and the preset messages first."""
        if not (self.system or self.messages) or not isinstance(messages, list | tuple):
            return messages
        if not messages or not isinstance(messages[0], Mapping):
            return messages  # The chat template names the mistake.
        if messages[0].get("role") in ("system", "developer"):
            return [messages[0], *self.messages, *messages[1:]]
        opening = [{"role": "system", "content": self.system}] if self.system else []
        return [*opening, *self.messages, *messages]


NO_PRESET = Preset()
