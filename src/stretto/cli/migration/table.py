"""Each flag and variable of llama-server, its expert-cache fork and dflash_server, with its fate.

docs/migrating.md is written from this file by `manual`.
"""

from stretto.cli.migration import values
from stretto.cli.migration.rows import Alias, Idle, Native, Refused, Row, Variable

_ROLLBACK = "rollback is always fast and exact, across shards too"
_ACTORS = "a ray:N device does that job"
_ONE_POOL = "one set of workers does all the work"
_DRAFT_SIZE = "a draft's size follows its measured gain"
_NO_SAMPLER = "there is no such sampler; drop the flag"
_OWN_ROPE = "RoPE follows the model's file; drop the flag"
_TEXT_ONLY = "only text is served; drop the flag"
_PREFIXES = "any request reuses the pages of any earlier one"
_PLAIN_LOG = "the log is a few plain lines; see --verbose and /status"
_OTHER_CODE = "it concerns code that only the other server has"
_WHOLE_DRAFTER = "a drafter holds all its weights in one place; use -ngld or --draft-device"

_MODELS = (
    Native("-m --model --offline -lm --load-mode -lzm --lazy-mode --ple-prefetch -hff --hf-file"),
    Alias("-hf -hfr --hf-repo REPO", "--model"),
    Alias("--mlock", "--load-mode mlock"),
    Alias("-dio --direct-io", "--load-mode dio"),
    Alias("-fit --fit [on|off]", "--fit", "on if bare", values.fit),
    Idle("--mmap --no-mmap --repack -nr --no-repack", "weights are always read and repacked"),
    Idle("-ndio --no-direct-io", "that is the default"),
    Idle("--warmup --no-warmup", "there is no warm-up pass"),
    Idle("--check-tensors", "a file's structure is always checked, and its values never"),
    Idle(
        "--mmproj-auto --no-mmproj --no-mmproj-auto --mmproj-offload --no-mmproj-offload",
        "no projector is ever loaded",
    ),
    Idle(
        "--image-min-tokens --image-max-tokens -mmdev --mmproj-device --media-path VALUE",
        "no projector is ever loaded",
    ),
    Refused("-mm --mmproj -mmu --mmproj-url FILE", _TEXT_ONLY),
    Refused("-mu --model-url -dr --docker-repo URL", "download the file and name it with -m"),
    Refused("-hft --hf-token TOKEN", "set HF_TOKEN in the environment"),
    Refused("--ple --shard FILE", "put the shards in one folder and name any of them"),
    Refused(
        "--lora --lora-scaled --control-vector --control-vector-scaled FILE",
        "merge it into the model's file",
    ),
    Refused(
        "--gpt-oss-20b-default --gpt-oss-120b-default --fim-qwen-1.5b-default "
        "--fim-qwen-3b-default --fim-qwen-7b-default --fim-qwen-30b-default --fim-qwen-7b-spec "
        "--fim-qwen-14b-spec",
        "there are no presets; name the model with -hf",
    ),
    Refused("--override-kv KEY=VALUE", "change the key in the model's file"),
    Refused("--models-dir --models-preset --models-max VALUE", "start one server for each model"),
)
_CONTEXT = (
    Native("-c --ctx-size", "requests share the whole context; it is not divided by -np"),
    Native("-ctk --cache-type-k -ctv --cache-type-v", "of llama.cpp's types: f16, q8_0 and q4_0"),
    Native(
        "-b --batch-size -ub --ubatch-size -cram --cache-ram --ctx-checkpoints --swa-checkpoints "
        "--cache-prompt --no-cache-prompt --prefix-cache-slots --prefill-cache-slots "
        "--kv-cache-dir --kv-cache-budget"
    ),
    Native("--fa-window", "instructions and tools stay in view"),
    Alias("-np --parallel N", "--parallel", "-1 is the default", values.parallel),
    Alias("--max-ctx N", "--ctx-size"),
    Alias("--chunk N", "--ubatch-size"),
    Alias("-ctxcp N", "--ctx-checkpoints"),
    Idle("-fa --flash-attn [on|off|auto|1|0|true|false]", "attention is always fused"),
    Idle("-cb --cont-batching -nocb --no-cont-batching", "batching is always continuous"),
    Idle("-kvu --kv-unified -no-kvu --no-kv-unified", "requests always share one paged cache"),
    Idle("-dt --defrag-thold X", "requests always share one paged cache"),
    Idle("--swa-full --cache-idle-slots --no-cache-idle-slots", _PREFIXES),
    Idle("--cache-reuse -cms --checkpoint-min-step N", _PREFIXES),
    Idle("-sps --slot-prompt-similarity X", _PREFIXES),
    Idle("--slot-save-path DIR", "there are no slots to save; see --kv-cache-dir"),
    Idle("--no-context-shift", "the context is never shifted"),
    Idle("--keep N", "the context is never shifted"),
    Idle("-fitt --fit-target -fitc --fit-ctx MIB", "--fit has its own margins; see --gpu-memory"),
    Idle(
        "--ds4-prefill exact|dense|sparse",
        "prefill is always batched, uses the model's own indexer, and gives the bits of "
        "token-by-token decoding",
    ),
    Idle("--ds4-fused-decode", "every step already runs as one prepared program"),
    Refused("--context-shift", "an answer ends where the context does; drop it and raise -c"),
    Refused("--kv-unified-per-slot N", "requests share the whole context; use -c"),
    Refused("--rope-scaling TYPE", _OWN_ROPE),
    Refused("--rope-scale --rope-freq-scale X", _OWN_ROPE, (0, 1)),
    Refused("--rope-freq-base --yarn-orig-ctx X", _OWN_ROPE, (0,)),
    Refused(
        "--yarn-ext-factor --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast X", _OWN_ROPE, (-1,)
    ),
)
_PROCESSORS = (
    Native("-t --threads -Cr --cpu-range --cpu-strict"),
    Alias("-C --cpu-mask HEX", "--cpu-range", convert=values.cpu_mask),
    Idle(
        "-tb --threads-batch -td --threads-draft --spec-draft-threads -tbd --threads-batch-draft "
        "--spec-draft-threads-batch --cpu-strict-batch --cpu-strict-draft --spec-draft-cpu-strict "
        "--cpu-strict-batch-draft --spec-draft-cpu-strict-batch N",
        _ONE_POOL,
    ),
    Idle(
        "-Cb --cpu-mask-batch -Crb --cpu-range-batch -Cd --cpu-mask-draft -Crd --cpu-range-draft "
        "--spec-draft-cpu-mask --spec-draft-cpu-range -Cbd --cpu-mask-batch-draft "
        "--spec-draft-cpu-mask-batch CPUS",
        _ONE_POOL,
    ),
    Idle(
        "--poll --poll-batch --poll-draft --spec-draft-poll --poll-batch-draft "
        "--spec-draft-poll-batch N",
        "workers spin briefly and then sleep",
    ),
    Idle(
        "--prio --prio-batch --prio-draft --spec-draft-prio --prio-batch-draft "
        "--spec-draft-prio-batch N",
        "priority is left alone; use nice",
    ),
    Idle("--numa distribute|isolate|numactl", "the system places memory; use numactl"),
    Idle("--threads-http N", "one event loop serves HTTP"),
)
_DEVICES = (
    Native(
        "-ngl --n-gpu-layers --gpu-layers -ngld --spec-draft-ngl --n-gpu-layers-draft "
        "--gpu-layers-draft",
        "without a hardware GPU the CPU runs the model, with a notice",
    ),
    Native("-dev --device --target-devices --draft-device", "see [Device names](#device-names)"),
    Native(
        "--list-devices --target-layer-split --target-split-mode -kvo --kv-offload -bs "
        "--backend-sampling --decode-overlap --decode-boundary-overlap --phase-aware-workspace"
    ),
    Native("-nkvo --no-kv-offload", "refused on a GPU, where a cache stays with its layer"),
    Alias("--target-device DEVICE", "--device"),
    Alias("-devd --device-draft --spec-draft-device DEVICE", "--draft-device"),
    Alias("-mg --main-gpu N", "--main-gpu", "the device, where the model is not split"),
    Alias(
        "-ts --tensor-split LIST",
        "--tensor-split",
        "`--target-layer-split`, over the first GPUs unless `--device` lists others",
    ),
    Alias(
        "-sm --split-mode none|layer|row|tensor",
        "--split-mode",
        "`--target-split-mode`, over all GPUs unless `--device` lists others; row is tensor, and "
        "none keeps one device",
    ),
    Idle("--peer-access", "transfers between devices go through the host"),
    Idle(
        "--draft-ipc-bin --draft-ipc-work-dir --target-shard-ipc-bin --target-shard-ipc-work-dir "
        "PATH",
        _ACTORS,
    ),
    Idle("--draft-ipc-ring-cap N", _ACTORS),
    Idle("--no-host --op-offload --no-op-offload", "an operation runs where its layer is"),
    Refused("--rpc SERVERS", "use --target-devices with ray:N"),
    Refused("-ncffn --n-cpu-ffn N", "a dense layer is placed whole; use -ngl", (0,)),
)
_EXPERTS = (
    Native(
        "--moe-expert-cache-size --moe-expert-cache-mib",
        "slots are on the GPU, or without one in RAM; a size beyond the experts holds them all",
    ),
    Native("--moe-expert-profile", "see [Expert profiles](#expert-profiles)"),
    Native("--moe-profile-adapt --moe-gpu-miss-fraction"),
    Native("--adaptive-experts", "applies to every token, not only to drafts"),
    Native(
        "-ncmoe --n-cpu-moe",
        "frees as much of the GPU as N layers' experts take, by giving every layer fewer slots",
    ),
    Alias("-cmoe --cpu-moe", f"--n-cpu-moe {values.ALL_LAYERS}", "keeps one token's slots"),
    Alias(
        "-ot --override-tensor PATTERN=CPU",
        "--n-cpu-moe",
        "only for a pattern that names all experts, such as `exps=CPU`",
        values.override_tensor,
    ),
    Alias("--moe-cache-mib N", "--moe-expert-cache-mib"),
    Alias("--moe-cache-cpu-share X", "--moe-gpu-miss-fraction", "1 minus X", values.cpu_share),
    Alias(
        "--moe-hybrid on|off",
        "--moe-hybrid",
        "on is the default: the CPU computes most missed experts; off is "
        "`--moe-gpu-miss-fraction 1`",
    ),
    Alias("--ds4-expert-top-k N", "--expert-top-k"),
    Idle("--moe-expert-cache-host-pinned-mb N", "the GPU's driver stages uploads"),
    Idle("--moe-source-graph-capacity", "every step already runs as one prepared program"),
    Idle("--moe-early-router", "reads from a disk are always forecast, and uploads never"),
    Idle(
        "--spec-draft-moe-expert-profile --spec-draft-moe-profile-adapt VALUE",
        "a drafter holds all its experts",
    ),
    Idle(
        "--moe-cache-allocation --spec-draft-moe-cache-allocation auto|uniform",
        "every layer has the same number of slots",
    ),
    Refused(
        "--spec-draft-moe-expert-cache-size -ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe "
        "--spec-draft-ncmoe N",
        _WHOLE_DRAFTER,
        (0,),
    ),
    Refused("-cmoed --cpu-moe-draft --spec-draft-cpu-moe", _WHOLE_DRAFTER),
    Refused("-otd --override-tensor-draft --spec-draft-override-tensor PATTERN", _WHOLE_DRAFTER),
)
_SPECULATION = (
    Native(
        "-md --model-draft --spec-draft-model --spec-draft-n-max --draft-max --spec-draft-p-min "
        "--draft-p-min --spec-lookup-chain --spec-lookup-chain-min --ddtree --ddtree-budget "
        "--verify-width --draft-swa"
    ),
    Alias("--spec-type LIST", "--spec-type", "every ngram type is lookup", values.spec_type),
    Alias("--spec-default", "--spec-type auto"),
    Alias(
        "--draft PATH",
        "--model-draft",
        "a .safetensors file stands for its folder, and a number is `--spec-draft-n-max`",
        values.draft,
    ),
    Alias("--draft-n N", "--spec-draft-n-max"),
    Alias("-hfd -hfrd --hf-repo-draft --spec-draft-hf REPO", "--model-draft"),
    Idle("--fast-rollback --no-fast-rollback --target-split-fast-rollback", _ROLLBACK),
    Idle("--spec-mtp-rs-planes N", _ROLLBACK),
    Idle(
        "-ubd --spec-draft-ubatch-size --spec-draft-n-ubatch -cd --ctx-size-draft N",
        "a drafter's sizes follow the model's",
    ),
    Idle(
        "-ctkd --cache-type-k-draft --spec-draft-type-k -ctvd --cache-type-v-draft "
        "--spec-draft-type-v TYPE",
        "a drafter's own cache is f16, and never changes an answer",
    ),
    Idle("--spec-draft-n-min --draft-min --draft-n-min N", _DRAFT_SIZE),
    Idle("--spec-draft-p-split --draft-p-split X", _DRAFT_SIZE),
    Idle(
        "--spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match "
        + "".join(
            f"--spec-ngram{kind}-{size} "
            for kind in ("", "-simple", "-map-k", "-map-k4v")
            for size in ("size-n", "size-m", "min-hits")
        )
        + "N",
        "look-up weighs matches of every length",
    ),
    Idle(
        "-lcs --lookup-cache-static -lcd --lookup-cache-dynamic FILE",
        "look-up reads only the history of requests",
    ),
    Idle("--spec-draft-sampling greedy|probabilistic", "drafts never change an answer"),
    Idle(
        "--spec-draft-backend-sampling --no-spec-draft-backend-sampling",
        "drafts never change an answer",
    ),
)
_SAMPLING = (
    Native(
        "--temp --temperature --top-k --top-p --min-p -s --seed --repeat-penalty --repeat-last-n "
        "--presence-penalty --frequency-penalty -l --logit-bias --ignore-eos --max-tokens "
        "--default-max-tokens --typical --typical-p --top-nsigma --top-n-sigma --xtc-probability "
        "--xtc-threshold --dry-multiplier --dry-base --dry-allowed-length --dry-penalty-last-n "
        "--dry-sequence-breaker"
    ),
    Native("--samplers --sampler-seq --sampling-seq", "penalties and dry must come first"),
    Alias("-n --n-predict --predict N", "--n-predict", "-2 is -1", values.predict),
    Alias("-r --reverse-prompt TEXT", "--stop"),
    Idle("-e --escape --no-escape", "the value of a flag is taken as it is"),
    Idle(
        "--dynatemp-exp --mirostat-lr --mirostat-ent --adaptive-decay X",
        "it tunes a sampler that is off",
    ),
    Refused("--mirostat X", _NO_SAMPLER, (0,)),
    Refused("--dynatemp-range X", _NO_SAMPLER, (0,), values.is_negative),
    Refused("--tfs X", _NO_SAMPLER, (1,)),
    Refused("--adaptive-target X", _NO_SAMPLER, (-1,), values.is_negative),
    Refused(
        "--grammar --grammar-file -j --json-schema -jf --json-schema-file TEXT",
        "send grammar or json_schema with each request",
        ("",),
    ),
    Refused("-sp --special --spm-infill", "drop the flag"),
)
_CHAT = (
    Native("--chat-template", "Jinja text, or a [built-in name](server.md#chat-templates)"),
    Native("--reasoning-format", "auto, deepseek or none"),
    Native(
        "--chat-template-file --chat-template-kwargs -rea --reasoning --reasoning-effort "
        "--reasoning-budget-message --think-max-tokens --hard-limit-reply-budget "
        "--reasoning-effort-low --reasoning-effort-medium --reasoning-effort-high "
        "--reasoning-effort-x-high --reasoning-effort-max"
    ),
    Alias(
        "--reasoning-budget N",
        "--think-max-tokens",
        "-1 sets none, and 0 is also `--reasoning off`",
        values.reasoning_budget,
    ),
    Idle("--jinja", "the model's own template is always used"),
    Idle("--prefill-assistant --no-skip-chat-parsing", "that is the default"),
    Idle("--reasoning-preserve", "earlier reasoning always reaches the template"),
    Refused("--no-jinja", "templates are always Jinja; drop the flag"),
    Refused("--no-prefill-assistant", "a last assistant message is continued; drop the flag"),
    Refused("--skip-chat-parsing", "use --reasoning-format none, or /completion"),
    Refused("--no-reasoning-preserve", "use the template's own switch in --chat-template-kwargs"),
)
_SERVER = (
    Native("--host --port", "one address; 127.0.0.1:8080 by default, also where theirs differs"),
    Native("--pooling", "mean, last or cls"),
    Native(
        "-a --alias --api-key --api-key-file --ssl-key-file --ssl-cert-file --no-cors --ui "
        "--no-ui --log-file -v --verbose --version"
    ),
    Alias("--model-name NAME", "--alias"),
    Alias("--cors-origins LIST", "--cors-origin", "localhost is the default", values.cors_origins),
    Alias("--webui", "--ui"),
    Alias("--no-webui", "--no-ui"),
    Alias("--log-verbose", "--verbose"),
    Alias("--usage", "--help"),
    Idle("--metrics --embedding --embeddings", "that route is always served"),
    Idle("--slots --no-slots --props", "/status and /props show the state, and never change it"),
    Native("-to --timeout", "for a client that sends or reads nothing; 600 s by default"),
    Idle("--sse-ping-interval N", "a silent stream gets a keep-alive every 5 s"),
    Idle("--sleep-idle-seconds N", "the model stays loaded"),
    Idle("--tags LIST", "the model has only its name"),
    Idle(
        "--ui-config --webui-config --ui-config-file --webui-config-file JSON",
        "the chat page keeps its settings in the browser",
    ),
    Idle(
        "--experimental-logs --log-disable --log-prefix --no-log-prefix --log-timestamps "
        "--no-log-timestamps --log-jsonl --no-log-jsonl --perf --no-perf --verbose-prompt",
        _PLAIN_LOG,
    ),
    Idle("--log-colors [on|off|auto]", _PLAIN_LOG),
    Idle("-lv --verbosity --log-verbosity N", _PLAIN_LOG),
    Idle(
        "-no-ag --no-agent --no-ui-mcp-proxy --no-webui-mcp-proxy --no-cors-credentials",
        "that is the default",
    ),
    Refused("--embd-normalize N", "embeddings have length 1; drop the flag", (2,)),
    Refused("--rerank --reranking", "there is no such route; drop the flag"),
    Refused("--api-prefix --path PATH", "put a proxy in front", ("",)),
    Refused("--cors-methods --cors-headers LIST", "limit pages with --cors-origin", ("*",)),
    Refused("--cors-credentials", "pages send their key in a header; drop the flag"),
    Refused("--reuse-port", "give each server a port of its own"),
    Refused("-ag --agent --ui-mcp-proxy --webui-mcp-proxy", "the server runs no tool; drop it"),
    Refused(
        "--tools --mcp-servers-config --mcp-servers-json TOOLS", "the server runs no tool; drop it"
    ),
)

FLAGS: dict[str, tuple[Row, ...]] = {
    "Models": _MODELS,
    "Context and caches": _CONTEXT,
    "Processors": _PROCESSORS,
    "Devices": _DEVICES,
    "Experts": _EXPERTS,
    "Speculation": _SPECULATION,
    "Sampling": _SAMPLING,
    "Chat and reasoning": _CHAT,
    "Server": _SERVER,
}
ROWS = {spelling: row for rows in FLAGS.values() for row in rows for spelling in row.spellings}

# The first row that matches a name applies. Of two that set one flag, the later wins.
VARIABLES = (
    Variable("GGML_MOE_SOURCE_GPU_MISS_FRACTION", "--moe-gpu-miss-fraction"),
    Variable(
        "GGML_MOE_HYBRID",
        "--moe-hybrid",
        values={"required": "on", "on": "on", "1": "on", "off": "off", "0": "off"},
    ),
    Variable(
        "GGML_MOE_HYBRID_ADMISSION",
        "--moe-profile-adapt",
        "an upload always takes a slot, so this decides whether use can displace a profile's "
        "experts for good",
        {"off": "off", "demand": "on"},
    ),
    Variable("GGML_MOE_HYBRID_PROFILE_ADAPT", "--moe-profile-adapt"),
    Variable(
        "GGML_MOE_EXPERT_PROFILE",
        "--moe-expert-profile",
        "but a file that cannot be used earns a warning, and the server starts without it",
    ),
    Variable("DFLASH27B_DRAFT_SWA", "--draft-swa"),
    Variable("DFLASH27B_PREFILL_UBATCH", "--ubatch-size"),
    Variable("DFLASH_SPLIT_FAST_ROLLBACK", "--target-split-fast-rollback", _ROLLBACK),
    Variable("CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES GGML_VK_VISIBLE_DEVICES", "--visible"),
    Variable("LLAMA_API_KEY", "--api-key", "unless STRETTO_API_KEY is set"),
    Variable("LLAMA_ARG_BATCH", "--batch-size"),
    Variable("LLAMA_ARG_UBATCH", "--ubatch-size"),
    Variable("LLAMA_ARG_N_PARALLEL", "--parallel"),
    Variable("LLAMA_ARG_THINK", "--reasoning-format"),
    Variable("LLAMA_ARG_THINK_BUDGET", "--reasoning-budget"),
    Variable("LLAMA_ARG_THINK_BUDGET_MESSAGE", "--reasoning-budget-message"),
    Variable("LLAMA_ARG_ROPE_SCALING_TYPE", "--rope-scaling"),
    Variable("LLAMA_ARG_SPEC_DRAFT_HF_REPO", "--spec-draft-hf"),
    Variable("LLAMA_ARG_STATIC_PATH", "--path"),
    Variable("LLAMA_ARG_ENDPOINT_METRICS", "--metrics"),
    Variable("DFLASH_SAMPLED_VERIFY", note="sampled requests always use drafts"),
    Variable("GGML_MOE_* DFLASH* LLAMA_ARG_*", note=_OTHER_CODE),
)
# These are common, so only a profile's earn a notice.
PROFILE_VARIABLES = (
    Variable("GGML_* MOE_*", note=_OTHER_CODE),
    Variable("*", note="a profile sets no variable and loads no library"),
)
