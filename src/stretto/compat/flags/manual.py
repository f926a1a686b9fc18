"""Writes the manual's page: `python -m stretto.compat.flags.manual > docs/migrating.md`."""

import re

from stretto.compat.flags.rows import Alias, Ignored, Refused, Row, Variable
from stretto.compat.flags.table import FLAGS, PROFILE_VARIABLES, VARIABLES, VISIBLE_DEVICES

_BARE_FLAG = re.compile(r"(?<!\S)--?[a-z][a-z-]*")
_OPENING = """\
<!-- Written by `python -m stretto.compat.flags.manual` from src/stretto/compat/flags/table.py. -->
# Coming from llama-server or dflash_server

You can start Stretto with the command line that you use for llama-server, its expert-cache fork or
dflash_server. Replace the program's name with `stretto serve` and keep the rest:

```sh
stretto serve -m model.gguf -ngl all -fa on -c 16384 --jinja
stretto serve model.gguf --draft drafter.gguf --ddtree --max-ctx 32768 --target-device cuda:0
stretto serve --launch profiles.json:chat --set MODEL=model.gguf --port 9000
```

Add `--dry-run` to print the resulting settings without loading the model.

The [tables below](#flags) give each flag one of four statuses.

| Status | Meaning |
|---|---|
| Supported | Stretto has the same flag. |
| Same as | The flag is another name for one of Stretto's own. |
| Ignored | The flag is accepted and has no effect. The server lists such flags once, at start-up. |
| Refused | The flag is not implemented and would change an answer or a placement, so the server \
does not start. A value that changes nothing is accepted. |

If you repeat a flag, its last value counts. Two different flags that contradict each other are
refused. You can write a long flag with underscores in place of hyphens.

## Launch profiles

You can keep command lines in a JSON file, and start one with `--launch FILE:NAME`:

```json
{"chat": {"argv": ["llama-server", "-m", "${MODEL}", "--port", "${PORT:-8080}"],
          "environment": {"GGML_MOE_SOURCE_GPU_MISS_FRACTION": "0.17"},
          "benchmark_affinity": true}}
```

The value of `${NAME}` comes from `--set NAME=VALUE` or from the environment. A variable must be set
only if the text that holds it is used. The command line overrides `argv`, `argv` overrides
`environment`, and `environment` overrides the process's own variables.

Stretto never runs the first word of `argv`, and never sets a variable. It reads the variables that
are listed [below](#variables) as flags.

`benchmark_affinity` means `--cpu-strict 1`. On Linux, that flag pins each worker thread to one CPU,
and uses every physical core before the second hardware thread of any core.

## Device names

You can name a GPU as the other servers do, as in `--device CUDA1`. The names `cuda:N` and `CUDA0`
choose the [CUDA back end](cuda.md), if NVIDIA's driver and the card can run it. Otherwise they mean
`gpu:N`, as `hip:N`, `auto:N`, `ROCm0`, `Vulkan0`, `SYCL0` and `Metal` always do. If there is no
hardware GPU, the CPU runs the model and a notice says so. The GPUs of all vendors share the
numbering of `gpu:N`, which `--list-devices` shows.

The name `none` means `cpu`, and a list of names in `--device` means `--target-devices`. A model is
split over several devices only when a flag asks for that. If you give `-ngl` with a split, it must
be `all`, or 99 or more.

## Expert profiles

You can reuse the expert-cache fork's profiles, as in `--moe-expert-profile ranks.bin`. The flag
reads the JSON that `stretto calibrate` writes, and both formats of the fork: ranked lists (STRP,
version 1) and GGUF statistics (versions 1 to 3).

The fork's files are matched to a model by its layers and expert counts, so they serve any
quantisation of that model. The readers follow the fork's source code, and have not been run on
files that the fork wrote. For a profile in any other format, make a new one with
`stretto calibrate`.

## Flags
"""

_VARIABLES_OPENING = """\
## Variables

You can set any flag above with llama-server's variable for it: `LLAMA_ARG_CTX_SIZE=8192` means
`--ctx-size 8192`. These variables have other names or meanings.

| Variable | Status | Notes |
|---|---|---|"""


def _code(words: list[str]) -> str:
    return " ".join(f"`{word}`" for word in words).replace("|", "\\|")


def _sentence(clause: str) -> str:
    """Write a note as a sentence, with the flags that it mentions set as code."""
    clause = _BARE_FLAG.sub(r"`\g<0>`", clause)
    return f"{clause[0].upper()}{clause[1:]}." if clause else ""


def _flag_status(row: Row) -> str:
    if isinstance(row, Ignored):
        return "Ignored"
    if isinstance(row, Refused):
        neutral = " or ".join(_code([str(value) or '""']) for value in row.neutral)
        return f"Refused unless it is {neutral}" if neutral else "Refused"
    if isinstance(row, Alias) and row.target not in row.spellings:
        return f"Same as `{row.target}`"
    return "Supported"


def _flag_line(row: Row) -> str:
    words = row.spellings
    if "|" in row.metavar:
        words.append(row.metavar)
    return f"| {_code(words)} | {_flag_status(row)} | {_sentence(row.note)} |"


def _variable_line(row: Variable, where: str = "") -> str:
    status = f"Same as `{row.flag}`" if row.flag else "Ignored"
    if row.flag == VISIBLE_DEVICES:
        status = "Supported"
    values = (row.values or {}).items()
    renamed = ", ".join(f"`{theirs}` means `{ours}`" for theirs, ours in values if theirs != ours)
    notes = f"{_sentence(renamed)} {_sentence(row.note)}".strip()
    return f"| {_code(row.patterns.split())}{where} | {status} | {notes} |"


def manual() -> str:
    """The text of docs/migrating.md."""
    lines = [_OPENING]
    for topic, rows in FLAGS.items():
        lines += [f"### {topic}", "", "| Flags | Status | Notes |", "|---|---|---|"]
        lines += [_flag_line(row) for row in rows]
        lines.append("")
    lines.append(_VARIABLES_OPENING)
    lines += [_variable_line(row) for row in VARIABLES]
    lines += [_variable_line(row, " in a profile") for row in PROFILE_VARIABLES]
    return "\n".join(lines)


if __name__ == "__main__":
    print(manual())
