"""Translates other servers' flags, variables and launch profiles to Stretto's own flags.

There are four sources, and each overrides those before it: the process's environment, a profile's
environment, the profile's command line, and the command line that the user typed.
"""

from collections.abc import Mapping, Sequence

import click

from stretto.base.errors import InputError
from stretto.compat.flags.devices import translate_devices
from stretto.compat.flags.environment import read_environment
from stretto.compat.flags.parser import MODEL, Argument, FlagParser, fits
from stretto.compat.flags.rows import Alias, Ignored, Refused
from stretto.compat.flags.substitution import parse_assignments, unset_in
from stretto.compat.flags.table import PROFILE_VARIABLES, VARIABLES, VISIBLE_DEVICES
from stretto.compat.flags.translation import Translation

# With one of these, the command prints something and exits, so no other flag is looked at.
_EAGER_FLAGS = {"-h", "--help", "--help-all", "--usage", "--version", "--list-devices"}
# Parameters that exclude each other. A source that sets one overrides them all in earlier sources.
_ALTERNATIVES = (
    {MODEL, "named"},
    {"device", "target_devices"},
    {"chat_template", "chat_template_file"},
    {"moe_expert_cache_size", "moe_expert_cache_mib"},
    {"cors_origin", "no_cors"},
)


def translate(line: Sequence[str], parser: FlagParser, environ: Mapping[str, str]) -> Translation:
    typed = list(parser.parse(line))
    translator = _Translator(parser)
    if eager := [argument for argument in typed if argument.flag in _EAGER_FLAGS]:
        translator.add_source(eager)
        return translator.result

    assigned = parse_assignments(argument.text for argument in typed if argument.flag == "--set")
    variables = {**environ, **assigned}
    profile_line: list[Argument] = []
    profile_variables = {}
    unknown_keys = []
    if reference := _launch_reference(typed, has_assignments=bool(assigned)):
        from stretto.compat.flags.launch import read_profile  # It imports pydantic, which is slow.

        profile = read_profile(reference, variables)
        profile_line = list(parser.parse(profile.words))
        if any(argument.flag in ("--launch", "--set") for argument in profile_line):
            raise InputError(f"{reference} holds --launch or --set; give them on the command line")
        profile_variables = {n: assigned.get(n, value) for n, value in profile.environment.items()}
        unknown_keys = profile.unknown_keys

    inherited = {name: value for name, value in variables.items() if name not in profile_variables}
    if "STRETTO_API_KEY" in environ:
        inherited.pop("LLAMA_API_KEY", None)
    from_process, ignored_in_process = read_environment(inherited, VARIABLES, parser)
    from_profile, ignored_in_profile = read_environment(
        profile_variables, (*VARIABLES, *PROFILE_VARIABLES), parser
    )
    for argument in (*from_process, *from_profile):  # Variables never contradict: the last wins.
        translator.add_source([argument])
    translator.add_source(profile_line)
    translator.add_source(typed)

    result = translator.finish()
    result.ignored |= ignored_in_process | ignored_in_profile
    result.ignored |= dict.fromkeys(unknown_keys, "a profile has no such key")
    # A variable that is left over from another server could surprise, so its use is announced.
    process_variables = {argument.origin for argument in from_process}
    for argument in result.all_arguments():
        if argument.origin in process_variables:
            result.notices.append(f"{argument.origin} acts as {argument.flag}")
    return result


def _launch_reference(typed: Sequence[Argument], *, has_assignments: bool) -> str | None:
    """The FILE:NAME of --launch, if it was given."""
    references = {argument.text for argument in typed if argument.flag == "--launch"}
    if has_assignments and not references:
        raise click.UsageError("--set needs --launch, whose ${NAME} it fills in")
    if len(references) > 1:
        raise click.UsageError("--launch is given twice; one server starts one profile")
    if "" in references:
        raise click.UsageError("--launch needs a value, as in --launch profiles.json:chat")
    return references.pop() if references else None


class _Translator:
    """Collects the sources of flags, from the weakest to the strongest."""

    def __init__(self, parser: FlagParser) -> None:
        self._parser = parser
        self.result = Translation()

    def add_source(self, line: Sequence[Argument]) -> None:
        """Add the flags of one source. They must agree, and they override the earlier sources'."""
        flags = {argument.flag for argument in line}
        for flag in sorted(flags - self._parser.options.keys()):
            opposite = f"--no-{flag[2:]}"
            if opposite in flags:
                raise _contradiction(flag, opposite)

        source = Translation()
        for written in line:
            for argument in self._own_flags(written):
                self._add_argument(argument, source)

        hybrid = source.last("--moe-hybrid")
        if miss_fraction := source.last("moe_gpu_miss_fraction"):
            if hybrid and hybrid.text.lower() == "off":
                raise _contradiction(f"{hybrid.origin} off", miss_fraction.origin)
            self.result.take("--moe-hybrid")
        for alternatives in _ALTERNATIVES:
            if alternatives & source.arguments.keys():
                for name in alternatives:
                    self.result.take(name)
        self.result.arguments |= source.arguments

    def finish(self) -> Translation:
        """Translate the flags whose meaning depends on other flags."""
        self._drop_unused_draft_model()
        self._refuse_unset_variables()
        hybrid = self.result.take("--moe-hybrid")
        if hybrid and hybrid.text.lower() == "off":
            upload_all = Argument("--moe-gpu-miss-fraction", "1", hybrid.origin)
            self.result.arguments["moe_gpu_miss_fraction"] = [upload_all]
        translate_devices(self.result)
        return self.result

    def _add_argument(self, argument: Argument, source: Translation) -> None:
        option = self._parser.options.get(argument.flag)
        name = option.name if option and option.name else argument.flag
        is_repeatable = argument.flag == MODEL or (option is not None and option.multiple)
        earlier = source.arguments.setdefault(name, [])
        if earlier and not is_repeatable:
            self._check_override(earlier.pop(), argument)
        earlier.append(argument)

    def _check_override(self, old: Argument, new: Argument) -> None:
        """A flag may be repeated with another value, but two servers' flags must agree."""
        if old.origin == new.origin or self._effect(old) == self._effect(new):
            return
        if self._declaration(old.origin) is not self._declaration(new.origin):
            raise _contradiction(old.origin, new.origin)
        self.result.notices.append(f"{new.origin} overrides {old.origin}")

    def _declaration(self, flag: str) -> object:
        """What all spellings of one flag share: a click option or a row of the table."""
        return self._parser.options.get(flag) or self._parser.row(flag)

    def _effect(self, argument: Argument) -> str | bool:
        """The argument's value, or whether it turns its switch on."""
        option = self._parser.options.get(argument.flag)
        if argument.value is not None or option is None:
            return argument.text
        return argument.flag not in option.secondary_opts

    def _own_flags(self, argument: Argument) -> list[Argument]:
        """Apply the argument's row of the table."""
        if argument.flag in (MODEL, VISIBLE_DEVICES):
            return [argument]
        row = self._parser.row(argument.flag)
        value = argument.value
        origin = argument.origin
        if unset_in(value):  # `finish` reports it, unless a stronger source overrides it.
            flag = row.target.split()[0] if isinstance(row, Alias) else argument.flag
            return [Argument(flag, value, origin)]
        if value is not None and not fits(row.metavar, value):
            raise click.UsageError(f"{origin} takes {_described(row.metavar)}, not {value!r:.40}")

        if isinstance(row, Ignored):
            self.result.ignored[origin] = row.note
            return []
        if isinstance(row, Refused):
            if value is None or not row.accepts(value):
                raise _refusal(origin, row)
            self.result.ignored[origin] = "that value is the only one supported"
            return []
        try:
            flags = row.own_flags(value) if isinstance(row, Alias) else {argument.flag: value}
        except ValueError as error:
            raise click.UsageError(f"{origin} cannot be {value!r:.80}: {error}") from error
        translated = [Argument(flag, own_value, origin) for flag, own_value in flags.items()]
        for each in translated:
            self._check_type(each)
        return translated

    def _check_type(self, argument: Argument) -> None:
        """Check a translated value here, since click would blame a flag that nobody wrote."""
        option = self._parser.options.get(argument.flag)
        if option and argument.value is not None and argument.origin not in self._parser.options:
            try:
                option.type.convert(argument.value, None, None)
            except click.BadParameter as error:
                raise click.UsageError(f"{argument.origin}: {error.message}") from error

    def _drop_unused_draft_model(self) -> None:
        """A profile's ${DRAFTER} need not be set if --spec-type asks for no draft model."""
        spec_type = self.result.last("spec_type")
        types = spec_type.text if spec_type else ""
        is_used = not types or "draft-" in types or "auto" in types
        model_draft = self.result.last("model_draft")
        if model_draft and unset_in(model_draft.value) and not is_used:
            self.result.take("model_draft")

    def _refuse_unset_variables(self) -> None:
        values = [argument.value for argument in self.result.all_arguments()]
        unset = list(dict.fromkeys(name for value in values for name in unset_in(value)))
        if unset:
            flags = " ".join(f"--set {name}=..." for name in unset)
            message = f"the profile uses the unset {', '.join(unset)}; export it or add {flags}"
            raise InputError(message)


def _described(metavar: str) -> str:
    kind = metavar.strip("[]")
    return {"N": "a whole number", "X": "a number"}.get(kind, f"one of {kind.replace('|', ', ')}")


def _refusal(origin: str, row: Refused) -> click.UsageError:
    remedy = f"Leave it out or set it to {row.neutral[0]!r}" if row.neutral else "Leave it out"
    return click.UsageError(f"{origin} is not supported: {row.note}. {remedy}")


def _contradiction(one: str, other: str) -> click.UsageError:
    return click.UsageError(f"{one} contradicts {other}; drop one of them")
