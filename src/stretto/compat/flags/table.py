"""What becomes of each flag and variable of llama-server, its expert-cache fork and dflash_server.

manual.py writes docs/migrating.md from this table. A note is a whole sentence without its capital
and full stop, because it also stands in the middle of messages.
"""

from stretto.compat.flags import values
from stretto.compat.flags.rows import Alias, Ignored, Native, Refused, Row, Variable
from stretto.compat.keywords import KV_STAYS_WITH_LAYER, NEVER_MAPPED

VISIBLE_DEVICES = "--visible"  # stands for CUDA_VISIBLE_DEVICES and its like; no user can type it

_ROLLBACK = "rollback is always fast and exact, across shards too"
_ACTORS = "remote work runs on ray:N devices"
_ONE_POOL = "one thread pool does all the work"
_DRAFT_SIZE = "a draft's size follows its measured gain"
_NO_SAMPLER = "Stretto has no such sampler"
_OWN_ROPE = "RoPE always follows the model's file"
_TOWER_ON_CPU = "the vision tower always runs on the CPU"
_PREFIXES = "the prefix cache reuses any matching pages, and has no slots"
_PLAIN_LOG = "the log is a few plain lines; see --verbose and /status"
_OTHER_CODE = "only the other server has the code that is concerned"
_WHOLE_DRAFTER = (
    "a draft model's experts stay with its layers; place those with -ngld or --draft-device"
)

_MODELS = (
    Native("-m --model --offline -lzm --lazy-mode --ple-prefetch -hff --hf-file"),
    Native(
        "-lm --load-mode",
        f"{NEVER_MAPPED}, so `none` and `mmap` mean `auto`, and `mmap+mlock` means `mlock`",
    ),
    Alias("-hf -hfr --hf-repo REPO", "--model"),
    Alias("--mlock", "--load-mode mlock"),
    Alias("-dio --direct-io", "--load-mode dio"),
    Alias("-fit --fit [on|off]", "--fit", "without a value, it means `on`", values.fit),
    Ignored("--mmap --no-mmap --repack -nr --no-repack", "weights are always read and repacked"),
    Ignored("-ndio --no-direct-io", "that is the default"),
    Ignored("--warmup --no-warmup", "there is no warm-up pass"),
    Ignored("--check-tensors", "a file's structure is always checked, and its values never"),
    Native("-mm --mmproj --mmproj-auto --no-mmproj --image-min-tokens --image-max-tokens"),
    Alias("--no-mmproj-auto", "--no-mmproj"),
    Ignored("--mmproj-offload --no-mmproj-offload", _TOWER_ON_CPU),
    Ignored("-mmdev --mmproj-device VALUE", _TOWER_ON_CPU),
    Ignored("--media-path VALUE", "a request's pictures must be inline data"),
    Refused("-mmu --mmproj-url URL", "download the file and name it with --mmproj"),
    Refused("-mu --model-url -dr --docker-repo URL", "download the file and name it with -m"),
    Refused("-hft --hf-token TOKEN", "set HF_TOKEN in the environment"),
    Refused("--ple --shard FILE", "put the shards in one folder and name any of them"),
    Native("--lora --lora-init-without-apply", "see [LoRA adapters](adapters.md)"),
    Alias("--lora-scaled PATH:SCALE", "--lora-scaled", "", values.scaled_adapters),
    Refused(
        "--control-vector --control-vector-scaled FILE", "merge the vector into the model's file"
    ),
    Refused(
        "--gpt-oss-20b-default --gpt-oss-120b-default --fim-qwen-1.5b-default "
        "--fim-qwen-3b-default --fim-qwen-7b-default --fim-qwen-30b-default --fim-qwen-7b-spec "
        "--fim-qwen-14b-spec",
        "there are no presets; name the model with -hf",
    ),
    Refused("--override-kv KEY=VALUE", "change the key in the model's file"),
    Native("--models-dir --models-preset --models-max", "see [Several models](several-models.md)"),
)
_CONTEXT = (
    Native("-c --ctx-size", "requests share the whole context, which is not divided by `-np`"),
    Native(
        "-ctk --cache-type-k -ctv --cache-type-v",
        "of llama.cpp's types, f16, q8_0 and q4_0 are supported",
    ),
    Native(
        "-b --batch-size -ub --ubatch-size -cram --cache-ram --ctx-checkpoints --swa-checkpoints "
        "--cache-prompt --no-cache-prompt --prefix-cache-slots --prefill-cache-slots "
        "--kv-cache-dir --kv-cache-budget"
    ),
    Native("--fa-window", "the system prompt and the tools stay in view"),
    Alias("-np --parallel N", "--parallel", "the value -1 means the default", values.parallel),
    Alias("--max-ctx N", "--ctx-size"),
    Alias("--chunk N", "--ubatch-size"),
    Alias("-ctxcp N", "--ctx-checkpoints"),
    Ignored("-fa --flash-attn [on|off|auto|1|0|true|false]", "attention is always fused"),
    Ignored("-cb --cont-batching -nocb --no-cont-batching", "batching is always continuous"),
    Ignored(
        "-kvu --kv-unified -no-kvu --no-kv-unified", "requests always share one paged KV cache"
    ),
    Ignored("-dt --defrag-thold X", "requests always share one paged KV cache"),
    Ignored("--swa-full --cache-idle-slots --no-cache-idle-slots", _PREFIXES),
    Ignored("--cache-reuse -cms --checkpoint-min-step N", _PREFIXES),
    Ignored("-sps --slot-prompt-similarity X", _PREFIXES),
    Ignored(
        "--slot-save-path DIR", "there are no slots to save; --kv-cache-dir saves the prefix cache"
    ),
    Ignored("--no-context-shift", "the context is never shifted"),
    Ignored("--keep N", "the context is never shifted"),
    Ignored(
        "-fitt --fit-target -fitc --fit-ctx MIB", "--fit has its own margins; see --gpu-memory"
    ),
    Ignored(
        "--ds4-prefill exact|dense|sparse",
        "prefill is always batched, uses the model's own indexer, and gives the bits of "
        "token-by-token decoding",
    ),
    Ignored("--ds4-fused-decode", "every step already runs as one prepared program"),
    Refused("--context-shift", "an answer ends where the context does; raise -c for longer ones"),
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
    Ignored(
        "-tb --threads-batch -td --threads-draft --spec-draft-threads -tbd --threads-batch-draft "
        "--spec-draft-threads-batch --cpu-strict-batch --cpu-strict-draft --spec-draft-cpu-strict "
        "--cpu-strict-batch-draft --spec-draft-cpu-strict-batch N",
        _ONE_POOL,
    ),
    Ignored(
        "-Cb --cpu-mask-batch -Crb --cpu-range-batch -Cd --cpu-mask-draft -Crd --cpu-range-draft "
        "--spec-draft-cpu-mask --spec-draft-cpu-range -Cbd --cpu-mask-batch-draft "
        "--spec-draft-cpu-mask-batch CPUS",
        _ONE_POOL,
    ),
    Ignored(
        "--poll --poll-batch --poll-draft --spec-draft-poll --poll-batch-draft "
        "--spec-draft-poll-batch N",
        "workers spin briefly and then sleep",
    ),
    Ignored(
        "--prio --prio-batch --prio-draft --spec-draft-prio --prio-batch-draft "
        "--spec-draft-prio-batch N",
        "the process's priority is never changed; use nice",
    ),
    Ignored(
        "--numa distribute|isolate|numactl",
        "threads and weights are always spread over the allowed nodes; narrow those with numactl",
    ),
    Ignored("--threads-http N", "one event loop serves HTTP"),
)
_DEVICES = (
    Native(
        "-ngl --n-gpu-layers --gpu-layers -ngld --spec-draft-ngl --n-gpu-layers-draft "
        "--gpu-layers-draft",
        "without a hardware GPU, the CPU runs the model and a notice says so",
    ),
    Native("-dev --device --target-devices --draft-device", "see [Device names](#device-names)"),
    Native(
        "--list-devices --target-layer-split --target-split-mode -bs "
        "--backend-sampling --decode-overlap --decode-boundary-overlap --phase-aware-workspace"
    ),
    Native("-kvo --kv-offload", f"it has no effect, because {KV_STAYS_WITH_LAYER}"),
    Native("-nkvo --no-kv-offload", "it is refused when a GPU is in use; lower `-ngl` instead"),
    Alias("--target-device DEVICE", "--device"),
    Alias("-devd --device-draft --spec-draft-device DEVICE", "--draft-device"),
    Alias("-mg --main-gpu N", "--main-gpu", "it chooses the device for a model that is not split"),
    Alias(
        "-ts --tensor-split LIST",
        "--tensor-split",
        "it means `--target-layer-split` over the first GPUs, or over those that `--device` lists",
    ),
    Alias(
        "-sm --split-mode none|layer|row|tensor",
        "--split-mode",
        "it means `--target-split-mode` over all GPUs, or over those that `--device` lists. "
        "The value `row` means `tensor`, and `none` keeps the model on one device",
    ),
    Ignored("--peer-access", "transfers between devices go through the host"),
    Ignored(
        "--draft-ipc-bin --draft-ipc-work-dir --target-shard-ipc-bin --target-shard-ipc-work-dir "
        "PATH",
        _ACTORS,
    ),
    Ignored("--draft-ipc-ring-cap N", _ACTORS),
    Ignored("--no-host --op-offload --no-op-offload", "an op always runs on its layer's device"),
    Refused("--rpc SERVERS", "other machines join through Ray; use --target-devices with ray:N"),
    Refused("-ncffn --n-cpu-ffn N", "a dense layer is placed whole; use -ngl", (0,)),
)
_EXPERTS = (
    Native(
        "--moe-expert-cache-size --moe-expert-cache-mib",
        "the cache is on the GPU, or in RAM if there is no GPU. A size above the number of experts "
        "holds them all",
    ),
    Native("--moe-expert-profile", "see [Expert profiles](#expert-profiles)"),
    Native("--moe-profile-adapt", "the values `occurrence` and `occurrence-sync` both mean `on`"),
    Native("--moe-gpu-miss-fraction"),
    Native("--adaptive-experts", "it applies to every token, not only to drafts"),
    Native(
        "-ncmoe --n-cpu-moe",
        "it frees as much GPU memory as N layers' experts take, by shrinking every layer's cache",
    ),
    Alias(
        "-cmoe --cpu-moe",
        f"--n-cpu-moe {values.ALL_LAYERS}",
        "the GPU keeps room for one token's experts",
    ),
    Alias(
        "-ot --override-tensor PATTERN=CPU",
        "--n-cpu-moe",
        "the pattern must name all experts, as `exps=CPU` does",
        values.override_tensor,
    ),
    Alias("--moe-cache-mib N", "--moe-expert-cache-mib"),
    Alias(
        "--moe-cache-cpu-share X",
        "--moe-gpu-miss-fraction",
        "the miss fraction is 1 minus this share",
        values.cpu_share,
    ),
    Alias(
        "--moe-hybrid on|off",
        "--moe-hybrid",
        "with `on`, the default, the CPU computes most experts that miss the cache. The value "
        "`off` means `--moe-gpu-miss-fraction 1`",
    ),
    Alias("--ds4-expert-top-k N", "--expert-top-k"),
    Ignored(
        "--moe-expert-cache-host-pinned-mb N", "CUDA pins all experts, and WebGPU stages uploads"
    ),
    Ignored("--moe-source-graph-capacity", "every step already runs as one prepared program"),
    Ignored("--moe-early-router", "experts are always prefetched from a disk, and never to a GPU"),
    Ignored(
        "--spec-draft-moe-expert-profile --spec-draft-moe-profile-adapt VALUE",
        "a draft model holds all its experts",
    ),
    Ignored(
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
    Alias(
        "--spec-type LIST",
        "--spec-type",
        "`ngram-mod` and `ngram-cache` mean `lookup,ngram`, and the other `ngram-` types `lookup`",
        values.spec_type,
    ),
    Alias("--spec-default", "--spec-type auto"),
    Alias(
        "--draft PATH",
        "--model-draft",
        "a .safetensors file stands for its folder, and a number means `--spec-draft-n-max`",
        values.draft,
    ),
    Alias("--draft-n N", "--spec-draft-n-max"),
    Alias("-hfd -hfrd --hf-repo-draft --spec-draft-hf REPO", "--model-draft"),
    Ignored("--fast-rollback --no-fast-rollback --target-split-fast-rollback", _ROLLBACK),
    Ignored("--spec-mtp-rs-planes N", _ROLLBACK),
    Ignored(
        "-ubd --spec-draft-ubatch-size --spec-draft-n-ubatch -cd --ctx-size-draft N",
        "a draft model's sizes follow the target model's",
    ),
    Ignored(
        "-ctkd --cache-type-k-draft --spec-draft-type-k -ctvd --cache-type-v-draft "
        "--spec-draft-type-v TYPE",
        "a draft model's KV cache is always f16, and never changes an answer",
    ),
    Ignored("--spec-draft-n-min --draft-min --draft-n-min N", _DRAFT_SIZE),
    Ignored("--spec-draft-p-split --draft-p-split X", _DRAFT_SIZE),
    Ignored(
        "--spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match "
        + "".join(
            f"--spec-ngram{kind}-{size} "
            for kind in ("", "-simple", "-map-k", "-map-k4v")
            for size in ("size-n", "size-m", "min-hits")
        )
        + "N",
        "the `lookup` and `ngram` drafters weigh matches of every length",
    ),
    Ignored(
        "-lcs --lookup-cache-static -lcd --lookup-cache-dynamic FILE",
        "`stretto calibrate --drafts` stores counts, and users' text is never stored",
    ),
    Ignored("--spec-draft-sampling greedy|probabilistic", "drafts never change an answer"),
    Ignored(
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
    Alias("-n --n-predict --predict N", "--n-predict", "the value -2 means -1", values.predict),
    Alias("-r --reverse-prompt TEXT", "--stop"),
    Ignored("-e --escape --no-escape", "the value of a flag is taken as it is"),
    Ignored(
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
    Refused("-sp --special --spm-infill", "Stretto has no such mode"),
)
_CHAT = (
    Native(
        "--chat-template", "it takes Jinja text, or a [built-in name](server.md#chat-templates)"
    ),
    Native("--reasoning-format", "it takes `auto`, `deepseek` or `none`"),
    Native(
        "--chat-template-file --chat-template-kwargs -rea --reasoning --reasoning-effort "
        "--reasoning-budget-message --think-max-tokens --hard-limit-reply-budget "
        "--reasoning-effort-low --reasoning-effort-medium --reasoning-effort-high "
        "--reasoning-effort-x-high --reasoning-effort-max"
    ),
    Alias(
        "--reasoning-budget N",
        "--think-max-tokens",
        "the value -1 sets no budget, and 0 also means `--reasoning off`",
        values.reasoning_budget,
    ),
    Ignored("--jinja", "the model's own template is always used"),
    Ignored("--prefill-assistant --no-skip-chat-parsing", "that is the default"),
    Ignored("--reasoning-preserve", "earlier reasoning always reaches the template"),
    Refused("--no-jinja", "templates are always Jinja"),
    Refused("--no-prefill-assistant", "a last assistant message is always continued"),
    Refused("--skip-chat-parsing", "use --reasoning-format none, or /completion"),
    Refused("--no-reasoning-preserve", "use the template's own switch in --chat-template-kwargs"),
)
_SERVER = (
    Native(
        "--host --port",
        "the server listens on one address, by default 127.0.0.1:8080, even where the other"
        " server's default differs",
    ),
    Native("--pooling", "it takes `mean`, `last` or `cls`"),
    Native(
        "-a --alias --api-key --api-key-file --ssl-key-file --ssl-cert-file --no-cors --ui "
        "--no-ui --log-file -v --verbose --version"
    ),
    Alias("--model-name NAME", "--alias"),
    Alias(
        "--cors-origins LIST",
        "--cors-origin",
        "the value `localhost` means the default",
        values.cors_origins,
    ),
    Alias("--webui", "--ui"),
    Alias("--no-webui", "--no-ui"),
    Alias("--log-verbose", "--verbose"),
    Alias("--usage", "--help"),
    Ignored("--metrics --embedding --embeddings", "that route is always served"),
    Ignored("--slots --no-slots --props", "/status and /props show the state, and never change it"),
    Native(
        "-to --timeout", "it drops a client that sends or reads nothing, by default after 600 s"
    ),
    Ignored("--sse-ping-interval N", "a silent stream gets a keep-alive every 5 s"),
    Native("--sleep-idle-seconds", "it is another name for `--keep-alive`"),
    Ignored("--tags LIST", "a model has a name and no tags"),
    Ignored(
        "--ui-config --webui-config --ui-config-file --webui-config-file JSON",
        "the chat page keeps its settings in the browser",
    ),
    Ignored(
        "--experimental-logs --log-disable --log-prefix --no-log-prefix --log-timestamps "
        "--no-log-timestamps --log-jsonl --no-log-jsonl --perf --no-perf --verbose-prompt",
        _PLAIN_LOG,
    ),
    Ignored("--log-colors [on|off|auto]", _PLAIN_LOG),
    Ignored("-lv --verbosity --log-verbosity N", _PLAIN_LOG),
    Ignored(
        "-no-ag --no-agent --no-ui-mcp-proxy --no-webui-mcp-proxy --no-cors-credentials",
        "that is the default",
    ),
    Refused("--embd-normalize N", "embeddings have length 1", (2,)),
    Ignored("--rerank --reranking", "a reranker's file says that it is one"),
    Refused(
        "--api-prefix --path PATH",
        "the routes and pages are fixed; put a proxy in front to change them",
        ("",),
    ),
    Refused("--cors-methods --cors-headers LIST", "limit pages with --cors-origin", ("*",)),
    Refused("--cors-credentials", "pages send their key in a header"),
    Refused("--reuse-port", "give each server a port of its own"),
    Refused("-ag --agent --ui-mcp-proxy --webui-mcp-proxy", "the server never runs a tool itself"),
    Refused(
        "--tools --mcp-servers-config --mcp-servers-json TOOLS",
        "the server never runs a tool itself",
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
        "an uploaded expert always takes a slot, so this decides only whether it can displace a "
        "profile's expert for good",
        {"off": "off", "demand": "on"},
    ),
    Variable("GGML_MOE_HYBRID_PROFILE_ADAPT", "--moe-profile-adapt"),
    Variable(
        "GGML_MOE_EXPERT_PROFILE",
        "--moe-expert-profile",
        "if the file cannot be used, the server warns and starts without it",
    ),
    Variable("DFLASH27B_DRAFT_SWA", "--draft-swa"),
    Variable("DFLASH27B_PREFILL_UBATCH", "--ubatch-size"),
    Variable("DFLASH_SPLIT_FAST_ROLLBACK", "--target-split-fast-rollback", _ROLLBACK),
    Variable(
        "CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES GGML_VK_VISIBLE_DEVICES",
        VISIBLE_DEVICES,
        "it renumbers the [device names](#device-names), and its first GPU is the default device",
    ),
    Variable("LLAMA_API_KEY", "--api-key", "it applies unless `STRETTO_API_KEY` is set"),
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
# Any process has variables like these, so they are reported only when a profile sets them.
PROFILE_VARIABLES = (
    Variable("GGML_* MOE_*", note=_OTHER_CODE),
    Variable("*", note="a profile sets no variable and loads no library"),
)
