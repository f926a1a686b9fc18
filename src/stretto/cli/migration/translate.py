"""From the environment, a profile and the command line, in rising rank, to our own flags."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import click

from stretto.base.errors import InputError
from stretto.cli.migration.devices import Placer
from stretto.cli.migration.environment import VISIBLE, read_environment
from stretto.cli.migration.launch import Profile, assignments, read_launch, unset_in
from stretto.cli.migration.rows import Alias, Idle, Refused
from stretto.cli.migration.table import PROFILE_VARIABLES, VARIABLES
from stretto.cli.migration.words import MODEL, Given, Grammar, fits

_ANSWERED_AT_ONCE = {"-h", "--help", "--help-all", "--usage", "--version", "--list-devices"}
# Of each of these groups, a higher rank replaces all.
_RIVALS = (
    {MODEL, "named"},
    {"device", "target_devices"},
    {"chat_template", "chat_template_file"},
    {"moe_expert_cache_size", "moe_expert_cache_mib"},
    {"cors_origin", "no_cors"},
)


@dataclass
class Translation:
    chosen: dict[str, list[Given]] = field(default_factory=dict)  # by the name of the parameter
    idle: dict[str, str] = field(default_factory=dict)  # flags and variables, with the reason
    notices: list[str] = field(default_factory=list)

    @property
    def arguments(self) -> list[str]:
        given = [each for listed in self.chosen.values() for each in listed]
        flags = (each for each in given if each.flag != MODEL)
        words = [[each.flag] if each.value is None else _attached(each) for each in flags]
        models = [each.value or "" for each in given if each.flag == MODEL]
        return [word for each in words for word in each] + ["--", *models]

    def origin(self, name: str) -> str:
        return self.chosen[name][-1].origin if name in self.chosen else ""

    def report(self) -> list[str]:
        """What start-up says, with one line for each reason."""
        names: dict[str, list[str]] = {}
        for name, reason in self.idle.items():
            names.setdefault(reason, []).append(name)
        idle = [f"no effect: {', '.join(listed)} ({reason})" for reason, listed in names.items()]
        return [*dict.fromkeys(self.notices), *idle]


def _attached(given: Given) -> list[str]:
    """Click sees no attached value after a flag of one letter."""
    value = given.value or ""
    return [given.flag, value] if len(given.flag) == 2 else [f"{given.flag}={value}"]


def translate(line: Sequence[str], grammar: Grammar, environ: Mapping[str, str]) -> Translation:
    typed, translator = list(grammar.split(line)), _Translator(grammar)
    if asked := [each for each in typed if each.flag in _ANSWERED_AT_ONCE]:
        translator.add(asked)
        return translator.result
    assigned = assignments(each.value or "" for each in typed if each.flag == "--set")
    launches = [each.value or "" for each in typed if each.flag == "--launch"]
    if assigned and not launches:
        raise click.UsageError("--set needs --launch, whose ${NAME} it fills in")
    if len(set(launches)) > 1:
        raise click.UsageError("--launch is given twice; one server starts one profile")
    profile = read_launch(launches[0], {**environ, **assigned}) if launches else Profile([], {}, [])
    stored = list(grammar.split(profile.words))
    if any(each.flag in ("--launch", "--set") for each in stored):
        raise InputError(f"{launches[0]} holds --launch or --set; give them on the command line")
    own = {name: assigned.get(name, value) for name, value in profile.environment.items()}
    inherited = {name: value for name, value in {**environ, **assigned}.items() if name not in own}
    if "STRETTO_API_KEY" in environ:
        inherited.pop("LLAMA_API_KEY", None)
    from_process, idle = read_environment(inherited, VARIABLES, grammar)
    from_profile, more = read_environment(own, (*VARIABLES, *PROFILE_VARIABLES), grammar)
    for each in (*from_process, *from_profile):
        translator.add([each])
    translator.add(stored)
    translator.add(typed)
    result = translator.finish()
    result.idle |= idle | more | dict.fromkeys(profile.other_keys, "a profile has no such key")
    inherits = {given.origin for given in from_process}
    used = (g for listed in result.chosen.values() for g in listed if g.origin in inherits)
    result.notices += [f"{given.origin} acts as {given.flag}" for given in used]
    return result


class _Translator:
    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self.result = grammar, Translation()

    def add(self, line: Sequence[Given]) -> None:
        """Flags of one rank, which replace what the lower ones have set."""
        flags, rank = {each.flag for each in line}, dict[str, list[Given]]()
        for flag in sorted(flags - self._grammar.options.keys()):
            if (opposite := f"--no-{flag[2:]}") in flags:
                _contradiction(flag, opposite)
        for given in (meant for each in line for meant in self._meaning(each)):
            option = self._grammar.options.get(given.flag)
            earlier = rank.setdefault((option and option.name) or given.flag, [])
            if earlier and given.flag != MODEL and not (option and option.multiple):
                self._replace(earlier.pop(), given)
            earlier.append(given)
        hybrid, share = rank.get("--moe-hybrid"), rank.get("moe_gpu_miss_fraction")
        if hybrid and share and (hybrid[0].value or "").lower() == "off":
            _contradiction(f"{hybrid[0].origin} off", share[0].origin)
        if share:
            self.result.chosen.pop("--moe-hybrid", None)
        for rivals in _RIVALS:
            for name in rivals if rivals & rank.keys() else ():
                self.result.chosen.pop(name, None)
        self.result.chosen |= rank

    def _replace(self, old: Given, new: Given) -> None:
        """A flag may be repeated, but two servers' flags must agree."""
        if old.origin == new.origin or _says(old, self._grammar) == _says(new, self._grammar):
            return
        options, rows = self._grammar.options, self._grammar.row
        is_same = options.get(old.origin, rows(old.origin)) is options.get(
            new.origin, rows(new.origin)
        )
        if not is_same:
            _contradiction(old.origin, new.origin)
        self.result.notices.append(f"{new.origin} overrides {old.origin}")

    def _meaning(self, given: Given) -> Iterator[Given]:
        if given.flag in (MODEL, VISIBLE):
            yield given
            return
        row, value, origin = self._grammar.row(given.flag), given.value, given.origin
        if unset_in(value):  # It is named in the end, unless a higher rank replaces it.
            flag = row.target.split()[0] if isinstance(row, Alias) else given.flag
            yield Given(flag, value, origin)
            return
        if value is not None and not fits(row.value, value):
            kinds = {"N": "a whole number", "X": "a number"}
            wanted = kinds.get(kind := row.value.strip("[]"), f"one of {kind.replace('|', ', ')}")
            raise click.UsageError(f"{origin} takes {wanted}, not {value!r:.40}")
        if isinstance(row, Idle):
            self.result.idle[origin] = row.note
        elif isinstance(row, Refused):
            if value is None or not row.accepts(value):
                neutral = f" except as {row.neutral[0]!r}" if row.neutral else ""
                raise click.UsageError(f"{origin} is not supported{neutral}: {row.note}")
            self.result.idle[origin] = "that value is the only one here"
        else:
            try:
                meaning = row.meaning(value) if isinstance(row, Alias) else {given.flag: value}
            except ValueError as error:
                raise click.UsageError(f"{origin} cannot be {value!r:.80}: {error}") from error
            yield from (self._checked(Given(*each, origin)) for each in meaning.items())

    def _checked(self, given: Given) -> Given:
        """Click would blame our flag, which the user has not written."""
        option = self._grammar.options.get(given.flag)
        if option and given.value is not None and given.origin not in self._grammar.options:
            try:
                option.type.convert(given.value, None, None)
            except click.BadParameter as error:
                raise click.UsageError(f"{given.origin}: {error.message}") from error
        return given

    def finish(self) -> Translation:
        chosen = self.result.chosen
        types = chosen["spec_type"][-1].value if "spec_type" in chosen else None
        is_wanted = not types or "draft-" in types or "auto" in types
        if not is_wanted and any(unset_in(each.value) for each in chosen.get("model_draft", ())):
            del chosen["model_draft"]
        values = (each.value for listed in chosen.values() for each in listed)
        if unset := list(dict.fromkeys(name for value in values for name in unset_in(value))):
            names, remedy = ", ".join(unset), " ".join(f"--set {name}=..." for name in unset)
            raise InputError(f"the profile uses the unset {names}; export it or add {remedy}")
        hybrid = chosen.pop("--moe-hybrid", None)
        if hybrid and (hybrid[-1].value or "").lower() == "off":
            whole = Given("--moe-gpu-miss-fraction", "1", hybrid[-1].origin)
            chosen["moe_gpu_miss_fraction"] = [whole]
        Placer(chosen, self.result.idle, self.result.notices).place()
        return self.result


def _says(given: Given, grammar: Grammar) -> str | bool:
    if given.value is not None or given.flag not in grammar.options:
        return given.value or ""
    return given.flag not in grammar.options[given.flag].secondary_opts


def _contradiction(one: str, other: str) -> NoReturn:
    raise click.UsageError(f"{one} contradicts {other}; drop one of them")
