"""The result of translating a command line: Stretto's own flags, and what to tell the user."""

from dataclasses import dataclass, field

from stretto.compat.flags.parser import MODEL, Argument


@dataclass
class Translation:
    """Stretto's own flags for a command line. translate.py and devices.py fill it in."""

    # By the name of the click parameter. A flag that has no parameter is under its own spelling,
    # until it has been translated. Only a repeatable flag has more than one argument.
    arguments: dict[str, list[Argument]] = field(default_factory=dict)
    ignored: dict[str, str] = field(default_factory=dict)  # flags and variables, with the reason
    notices: list[str] = field(default_factory=list)

    def last(self, name: str) -> Argument | None:
        return self.arguments[name][-1] if name in self.arguments else None

    def take(self, name: str) -> Argument | None:
        """Remove a parameter's arguments, and return the last."""
        return self.arguments.pop(name)[-1] if name in self.arguments else None

    def origin(self, name: str) -> str:
        """The flag or the variable with which the user set a parameter, or "" if none did."""
        argument = self.last(name)
        return argument.origin if argument else ""

    def all_arguments(self) -> list[Argument]:
        return [argument for listed in self.arguments.values() for argument in listed]

    def command_line(self) -> list[str]:
        """The words for click to parse."""
        flags = []
        models = []
        for argument in self.all_arguments():
            if argument.flag == MODEL:
                models.append(argument.text)
            elif argument.value is None:
                flags.append(argument.flag)
            elif len(argument.flag) == 2:  # Click would take the "=" of -c=8 as part of the value.
                flags += [argument.flag, argument.value]
            else:
                flags.append(f"{argument.flag}={argument.value}")
        return [*flags, "--", *models]

    def report(self) -> list[str]:
        """The lines to log at start-up. Flags that are ignored for one reason share a line."""
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.ignored.items():
            by_reason.setdefault(reason, []).append(name)
        lines = list(dict.fromkeys(self.notices))
        for reason, names in by_reason.items():
            verb = "has" if len(names) == 1 else "have"
            lines.append(f"{', '.join(names)} {verb} no effect: {reason}")
        return lines
