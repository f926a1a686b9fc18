"""The flags that only `serve` has, and how `--help` groups all of its flags."""

import re

import click

from stretto.cli import flags
from stretto.cli.flags import EXISTING_FILE, flag_group
from stretto.cli.sections import names_in


def _cpus(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    cpus = set[int]()
    for part in text.split(","):
        match = re.fullmatch(r"([0-9]{0,4})-([0-9]{0,4})|([0-9]{1,4})", part.strip())
        if not match:
            raise click.BadParameter("write CPUs and ranges of them, as in 0-7,16")
        cpus.update(range(int(match[3] or match[1] or 0), int(match[3] or match[2] or 1023) + 1))
    return sorted(cpus)


launch_flags = flag_group(
    click.option("-hff", "--hf-file", metavar="FILE", help="The file of a GGUF repository."),
    click.option("--launch", metavar="FILE:NAME", help="Start an entry of a launch-profile file."),
    click.option(
        "--set",
        multiple=True,
        expose_value=False,
        metavar="NAME=VALUE",
        help="Fill in its ${NAME}.",
    ),
    click.option("--dry-run", is_flag=True, help="Print the resolved settings as JSON and exit."),
)
server_flags = flag_group(
    click.option(
        "--host", default="127.0.0.1", show_default=True, help="The address to listen on."
    ),
    click.option(
        "--port", default=8080, show_default=True, type=click.IntRange(0, 65535), metavar="N"
    ),
    click.option(
        "--replicas",
        type=click.IntRange(1, 64),
        metavar="N",
        help="Copies on Ray, behind this address.",
    ),
    click.option("-a", "--alias", metavar="NAME", help="The model's name in the API."),
    click.option(
        "--api-key", envvar="STRETTO_API_KEY", metavar="KEY", help="Require a key; a comma list."
    ),
    click.option("--api-key-file", type=EXISTING_FILE, help="More keys, one a line."),
    click.option("--ssl-cert-file", type=EXISTING_FILE, help="Serve HTTPS with this certificate."),
    click.option("--ssl-key-file", type=EXISTING_FILE, help="Its key, unless that file has it."),
    click.option(
        "--cors-origin", multiple=True, metavar="URL", help="Allow pages from it, or * for all."
    ),
    click.option("--no-cors", is_flag=True, help="Allow no other page, not even a local one."),
    click.option(
        "--allowed-host", multiple=True, metavar="NAME", help="A name that a proxy serves it under."
    ),
    click.option("--ui/--no-ui", default=True, help="Serve the chat and status pages."),
    click.option("--log-file", metavar="FILE", help="Append the log to it, too."),
    click.option(
        "--pooling",
        type=click.Choice(["mean", "last", "cls"]),
        help="Pool embeddings this way, in place of the file's own. It lets a chat model embed.",
    ),
    click.option(
        "-to",
        "--timeout",
        type=float,
        default=600,
        show_default=True,
        metavar="SECONDS",
        help="Drop a client that sends or reads nothing for this long. With 0, none is dropped.",
    ),
)
affinity_flags = flag_group(
    click.option("-Cr", "--cpu-range", metavar="LO-HI", callback=_cpus, help="Use only these."),
    click.option(
        "--cpu-strict", type=bool, default=False, metavar="0|1", help="Pin each worker to one CPU."
    ),
)
default_flags = flag_group(
    click.option("--stop", multiple=True, metavar="TEXT", help="Ends an answer. Repeatable."),
    click.option("--cache-prompt/--no-cache-prompt", default=None, help="Reuse cached prefixes."),
)

OWN = names_in(launch_flags, server_flags, affinity_flags)
EVERYDAY = (
    *("named", "host", "port", "alias", "api_key", "ctx_size", "threads", "n_gpu_layers"),
    *("model_draft", "temperature", "launch", "set", "dry_run"),
)
SECTIONS = {
    "Server": names_in(server_flags),
    "Chat and reasoning": names_in(flags.chat_flags),
    "Sampling": [*names_in(flags.sampling_flags), "stop"],
    "Caches": [*names_in(flags.cache_flags), "cache_prompt", "cache_type_k", "cache_type_v"],
    "Speculation": names_in(flags.draft_flags),
    "Memory and experts": names_in(flags.memory_flags, flags.lossy_flags),
    "Devices": names_in(flags.device_flags, affinity_flags, flags.gpu_flags),
    "Several devices": names_in(flags.cluster_flags),
}
