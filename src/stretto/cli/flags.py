"""Flags that commands share, in llama.cpp's spelling. `Settings` and `Options` check them."""

import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from stretto.base.options import Options
from stretto.base.settings import CACHE_TYPES, CPU_TARGETS, SPEC_TYPES, USUAL_TAU, Settings

F = TypeVar("F", bound=Callable[..., Any])


def flag_group(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _flag(spellings: str, name: str, type: Any, help: str, **more: Any) -> Callable[[Any], Any]:
    default = getattr(Settings, name, getattr(Options, name, None))
    shown = f"  [default: {default}]" if default not in (None, -1, (), 0) else ""
    metavar = {int: "N", float: "X"}.get(type, more.pop("metavar", None))
    if "flag_value" not in more:  # With a default, click would insist on a value.
        more["default"] = None
    return click.option(
        *spellings.split(),
        name,
        type=type,
        metavar=metavar,
        help=help + shown,
        **more,
    )


def _be_verbose(context: click.Context, parameter: click.Parameter, verbose: bool) -> None:
    if verbose:
        logging.getLogger("stretto").setLevel(logging.DEBUG)


def _biases(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> Any:
    matches = [re.fullmatch(r"(\d+)([+-](?:inf|\d*\.?\d+))", each) for each in given]
    if None in matches:
        raise click.BadParameter("write a token id and its bias, as in 15043+1 or 15043-inf")
    return {int(match[1]): float(match[2]) for match in matches if match} or None


verbose_flag = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_be_verbose,
    help="Show a traceback with each error.",
)
offline_flag = _flag("--offline", "offline", bool, "Never use the network.", is_flag=True)
model_flag = click.option(
    "-m", "--model", "named", metavar="MODEL", help="In place of the argument."
)


def _list_devices(context: click.Context, parameter: click.Parameter, is_given: bool) -> None:
    if is_given:
        from stretto.planning.devices import list_devices

        click.echo("\n".join(list_devices()))
        context.exit()


device_flags = flag_group(
    _flag("--device -dev", "device", str, "Where the model runs.", metavar="auto|cpu|gpu[:N]"),
    click.option(
        "--list-devices",
        is_flag=True,
        is_eager=True,
        expose_value=False,
        callback=_list_devices,
        help="Print the devices and exit.",
    ),
    _flag("--cpu-target", "cpu_target", str, f"One of {', '.join(CPU_TARGETS)}.", metavar="NAME"),
    offline_flag,
)
gpu_flags = flag_group(
    _flag(
        "-ngl --n-gpu-layers --gpu-layers",
        "n_gpu_layers",
        str,
        "The last layers, on the GPU.",
        metavar="N|all",
    ),
    _flag(
        "--spec-draft-ngl -ngld --n-gpu-layers-draft --gpu-layers-draft",
        "spec_draft_ngl",
        str,
        "Those of the drafter.",
        metavar="N|all",
    ),
    _flag("-ncmoe --n-cpu-moe", "n_cpu_moe", int, "Layers' worth of experts to keep off the GPU."),
    _flag("--gpu-memory", "gpu_memory", int, "MiB to plan for. Default: what is free."),
    _flag(
        "-kvo/-nkvo --kv-offload/--no-kv-offload",
        "kv_offload",
        bool,
        "A layer's cache is where the layer is.",
    ),
    _flag(
        "--moe-gpu-miss-fraction",
        "moe_gpu_miss_fraction",
        float,
        "Share of missed experts to upload.",
    ),
    _flag(
        "-bs --backend-sampling/--no-backend-sampling",
        "backend_sampling",
        bool,
        "Draw tokens on the GPU.",
    ),
    _flag(
        "--command-batching/--no-command-batching",
        "command_batching",
        bool,
        "Submit a step at once.",
    ),
    _flag("--decode-burst", "decode_burst", int, "Most tokens for one read-back."),
    _flag(
        "--decode-overlap/--no-decode-overlap",
        "decode_overlap",
        bool,
        "Queue a burst before reading the last.",
    ),
    _flag(
        "--decode-boundary-overlap/--no-decode-boundary-overlap",
        "decode_boundary_overlap",
        bool,
        "Record commands while the GPU works.",
    ),
    _flag(
        "--phase-aware-workspace",
        "phase_aware_workspace",
        bool,
        "Free a prompt's scratch memory while decoding.",
        is_flag=True,
    ),
    _flag("--rules", "rules", str, "Execution rules, to replace ours by name.", metavar="FILE"),
)
cluster_flags = flag_group(
    _flag(
        "--target-devices",
        "target_devices",
        str,
        "Split the model over cpu, gpu:N and ray:N.",
        metavar="LIST",
    ),
    _flag(
        "--target-layer-split",
        "target_layer_split",
        str,
        "Their weights. Default: their free memory.",
        metavar="LIST",
    ),
    _flag(
        "--target-split-mode", "target_split_mode", str, "What is divided.", metavar="layer|tensor"
    ),
    _flag("--draft-device", "draft_device", str, "Where the drafter runs.", metavar="DEVICE"),
    _flag(
        "--ray-address",
        "ray_address",
        str,
        "A running Ray. Default: start one here.",
        metavar="HOST:PORT",
    ),
)
memory_flags = flag_group(
    _flag("--fit -fit", "fit", str, "Choose unset sizes to suit the memory.", metavar="on|off"),
    _flag(
        "--load-mode -lm",
        "load_mode",
        str,
        "mlock keeps weights in RAM; dio bypasses the page cache.",
        metavar="MODE",
    ),
    _flag(
        "--lazy-mode -lzm",
        "lazy_mode",
        str,
        "Leave look-up tables in the file.",
        metavar="auto|on|off",
    ),
    _flag("--ple-prefetch", "ple_prefetch", bool, "Ask for their rows together.", is_flag=True),
    _flag("--moe-expert-cache-size", "moe_expert_cache_size", int, "Experts held in each layer."),
    _flag("--moe-expert-cache-mib", "moe_expert_cache_mib", int, "MiB of experts held in all."),
    _flag(
        "--moe-expert-profile",
        "moe_expert_profile",
        str,
        "Which to hold, from `stretto calibrate`.",
        metavar="FILE",
    ),
    _flag(
        "--moe-profile-adapt",
        "moe_profile_adapt",
        str,
        "Let use change the profile's ranking.",
        metavar="[on|off]",
        is_flag=False,
        flag_value="on",
    ),
)
lossy_flags = flag_group(
    _flag(
        "--fa-window",
        "fa_window",
        int,
        "Lossy: attend to this many tokens, instructions and tools.",
    ),
    _flag("--expert-top-k", "expert_top_k", int, "Lossy: use only this many experts."),
    _flag(
        "--adaptive-experts",
        "adaptive_experts",
        float,
        f"Lossy: use experts up to this share of the weight; {USUAL_TAU} if bare.",
        is_flag=False,
        flag_value=USUAL_TAU,
    ),
)
draft_flags = flag_group(
    _flag(
        "--spec-type",
        "spec_type",
        str,
        f"auto, none, or some of {','.join(SPEC_TYPES)}.",
        metavar="LIST",
    ),
    _flag(
        "-md --model-draft --spec-draft-model",
        "model_draft",
        str,
        "A small model, an MTP head or a DFlash drafter.",
        metavar="MODEL",
    ),
    _flag(
        "--spec-draft-n-max --draft-max", "spec_draft_n_max", int, "The greatest depth of a draft."
    ),
    _flag(
        "--spec-draft-p-min --draft-p-min",
        "spec_draft_p_min",
        float,
        "A network stops when it is less sure.",
    ),
    _flag(
        "--spec-lookup-chain",
        "spec_lookup_chain",
        int,
        "Most tokens from history beside a network.",
    ),
    _flag(
        "--spec-lookup-chain-min", "spec_lookup_chain_min", int, "The shortest match in history."
    ),
    _flag("--ddtree/--no-ddtree", "ddtree", bool, "Draft trees, or only chains."),
    _flag("--ddtree-budget", "ddtree_budget", int, "Most nodes in a draft."),
    _flag("--verify-width", "verify_width", int, "Verify this many rows, whatever they cost."),
    _flag("--draft-swa", "draft_swa", int, "A window for a DFlash drafter's layers but the last."),
)
engine_flags = flag_group(
    _flag("-t --threads", "threads", int, "Default: one for each physical core."),
    _flag("-c --ctx-size", "ctx_size", int, "Tokens of context. Default: the model's, if it fits."),
    _flag("-b --batch-size", "batch_size", int, "A step has at most this many rows."),
    _flag("-ub --ubatch-size", "ubatch_size", int, "A step has at most this many rows, too."),
    _flag("-np --parallel", "parallel", int, "Requests that run together."),
    _flag(
        "-ctk --cache-type-k",
        "cache_type_k",
        str,
        f"Lossy but for f16: {', '.join(CACHE_TYPES)}.",
        metavar="TYPE",
    ),
    _flag(
        "-ctv --cache-type-v", "cache_type_v", str, "Likewise for values; not qjl.", metavar="TYPE"
    ),
    draft_flags,
    memory_flags,
    lossy_flags,
    device_flags,
    gpu_flags,
    cluster_flags,
)
cache_flags = flag_group(
    _flag("--max-queue", "max_queue", int, "Requests that may wait."),
    _flag("--cache-ram -cram", "cache_ram", int, "MiB of prefixes. Default: the context's spare."),
    _flag("--ctx-checkpoints --swa-checkpoints", "ctx_checkpoints", int, "Windows kept for reuse."),
    _flag(
        "--prefix-cache-slots", "prefix_cache_slots", int, "Prefixes kept. Default: all that fit."
    ),
    _flag("--prefill-cache-slots", "prefill_cache_slots", int, "Prompts kept to their last token."),
    _flag("--kv-cache-dir", "kv_cache_dir", str, "Keep prefixes across restarts.", metavar="DIR"),
    _flag("--kv-cache-budget", "kv_cache_budget", int, "MiB that they may take there."),
)
sampling_flags = flag_group(
    _flag("-n --n-predict --predict --max-tokens", "max_tokens", int, "Tokens in an answer."),
    _flag("--temp --temperature", "temperature", float, "0 always takes the best token."),
    _flag("--top-k", "top_k", int, "Keep this many tokens; 0 keeps all."),
    _flag("--top-p", "top_p", float, "Keep this much probability."),
    _flag("--min-p", "min_p", float, "Keep tokens this likely beside the best."),
    _flag("-s --seed", "seed", int, "Default: a new one for each answer."),
    _flag("--repeat-penalty", "repeat_penalty", float, "Divides the logits of recent tokens."),
    _flag("--repeat-last-n", "repeat_last_n", int, "How many tokens are recent."),
    _flag("--presence-penalty", "presence_penalty", float, "For tokens that the answer has."),
    _flag("--frequency-penalty", "frequency_penalty", float, "For each time that it has them."),
    _flag(
        "-l --logit-bias",
        "logit_bias",
        str,
        "Repeatable.",
        metavar="ID+X",
        multiple=True,
        callback=_biases,
    ),
    _flag("--ignore-eos", "ignore_eos", bool, "Never end the turn.", is_flag=True),
)


def one_model(argument: str | None, named: str | None) -> str:
    if (argument is None) == (named is None):
        raise click.UsageError("name one model, as the argument or with -m")
    return argument or named or ""


EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
