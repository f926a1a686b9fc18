"""Writes the manual: `python -m stretto.cli.migration.manual > docs/migrating.md`."""

from stretto.cli.migration.environment import VISIBLE
from stretto.cli.migration.rows import Alias, Idle, Refused, Row, Variable
from stretto.cli.migration.table import FLAGS, PROFILE_VARIABLES, VARIABLES

_OPENING = """\
<!-- Written by `python -m stretto.cli.migration.manual` from cli/migration/table.py. -->
# Coming from llama-server or dflash_server

Replace the program's name with `stretto serve` and keep the rest. `--dry-run` prints the result.

```sh
stretto serve -m model.gguf -ngl all -fa on -c 16384 --jinja
stretto serve model.gguf --draft drafter.gguf --ddtree --max-ctx 32768 --target-device cuda:0
stretto serve --launch profiles.json:chat --set MODEL=model.gguf --port 9000
```

Each flag is native, another name for one of ours, without effect, or refused. Start-up lists those
without effect once. A flag that would change an answer or a placement, and is not implemented, is
refused unless its value changes nothing. Of a repeated flag the last counts; two flags that
disagree are refused. Long flags may have underscores for hyphens.

## Launch profiles

```json
{"chat": {"argv": ["llama-server", "-m", "${MODEL}", "--port", "${PORT:-8080}"],
          "environment": {"GGML_MOE_SOURCE_GPU_MISS_FRACTION": "0.17"},
          "benchmark_affinity": true}}
```

`--launch FILE:NAME` reads one entry. `${NAME}` comes from `--set NAME=VALUE` or the environment,
and is needed only where its text is used. The command line wins over `argv`, that over
`environment`, and that over the process's own variables. The first word of `argv` is never run and
no variable is ever set: those [below](#variables) are read as flags. `benchmark_affinity` is
`--cpu-strict 1`, which on Linux gives each worker one CPU, taking every physical core before a
second thread of any.

## Device names

`cuda:N`, `hip:N`, `auto:N`, `CUDA0`, `ROCm0`, `Vulkan0`, `SYCL0` and `Metal` are `gpu:N`, or the
CPU with a notice if there is no hardware GPU. GPUs of all vendors share one numbering, which
`--list-devices` shows. `none` is `cpu`, and a list in `--device` is `--target-devices`. A model is
split only when a flag asks for it, and then `-ngl` must be `all`, or 99 or more.

## Expert profiles

`--moe-expert-profile` reads the JSON of `stretto calibrate` and both forms of the expert-cache
fork: ranked lists (STRP, version 1) and GGUF statistics (versions 1 to 3). The fork's files are
matched by layers and expert counts, so they serve any quantisation of their model. These readers
follow the fork's source and have not been run on files that it wrote. For other files, use
`stretto calibrate`.

## Flags
"""


def _code(words: list[str]) -> str:
    return " ".join(f"`{word}`" for word in words).replace("|", "\\|")


def _fate(row: Row) -> str:
    note = f": {row.note}" * bool(row.note)
    if isinstance(row, Idle):
        return f"No effect{note}"
    if isinstance(row, Refused):
        values = [str(each) or '""' for each in row.neutral]
        return f"Refused{f' except as {_code(values)}' * bool(values)}{note}"
    if isinstance(row, Alias) and row.target not in row.spellings:
        return f"Is `{row.target}`{note}"
    return f"Native{note}"


def _use(row: Variable) -> str:
    if row.flag == VISIBLE:
        return "Renumbers the [device names](#device-names), and its first is the default device"
    if not row.flag:
        return f"No effect: {row.note}"
    pairs = ", ".join(f"{a} is {b}" for a, b in (row.values or {}).items() if a != b)
    return "; ".join(filter(None, (f"Is `{row.flag}`", pairs, row.note)))


def manual() -> str:
    lines = [_OPENING]
    for topic, rows in FLAGS.items():
        lines += [f"### {topic}", "", "| Flag | Here |", "|---|---|"]
        for row in rows:
            value = [row.value] * ("|" in row.value)
            lines.append(f"| {_code(row.spellings + value)} | {_fate(row)} |")
        lines.append("")
    lines += ["## Variables", ""]
    lines += ["`LLAMA_ARG_CTX_SIZE` is `--ctx-size`, and likewise for each flag above. Others:", ""]
    lines += ["| Variable | Here |", "|---|---|"]
    lines += [f"| {_code(row.names.split())} | {_use(row)} |" for row in VARIABLES]
    lines += [f"| {_code(r.names.split())} in a profile | {_use(r)} |" for r in PROFILE_VARIABLES]
    return "\n".join(lines)


if __name__ == "__main__":
    print(manual())
