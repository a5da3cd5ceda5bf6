"""The flags of llama-server, current and past, that pass with a note, grouped by why they may."""

from typing import NamedTuple


class Ignored(NamedTuple):
    why: str
    switches: str = ""
    value_flags: str = ""
    explained: bool = False  # whether the note gives `why`, because a user may miss what the flags do


GROUPS = (
    Ignored(
        "They tune llama.cpp's kernels, threads or memory, and leave the answers as they are.",
        """-bs --backend-sampling -dio -ndio --direct-io --no-direct-io --mlock --mmap --no-mmap --no-host
        --op-offload --no-op-offload -nr --repack --no-repack --swa-full -nocb --no-cont-batching -no-kvu
        --no-kv-unified -kvo --kv-offload --check-tensors""",
        """-fa --flash-attn -lm --load-mode -lzm --lazy-mode -dt --defrag-thold -fit --fit -fitc --fit-ctx
        -fitt --fit-target --kv-unified-per-slot -tb --threads-batch --threads-http --poll --poll-batch""",
    ),
    Ignored(
        "They tune llama.cpp's prompt cache, which changes only the speed.",
        "--cache-idle-slots --no-cache-idle-slots",
        """--cache-reuse -ctxcp --ctx-checkpoints --swa-checkpoints -cms --checkpoint-min-step -cpent
        --checkpoint-every-n-tokens -sps --slot-prompt-similarity""",
    ),
    Ignored(
        "They tune speculative decoding. The model verifies every draft, so they change only the speed.",
        "--spec-default -cmoed --cpu-moe-draft --spec-draft-cpu-moe --spec-draft-backend-sampling "
        "--no-spec-draft-backend-sampling",
        """-Cbd -Cd -Crd -cd -ctkd -ctvd -devd -lcd -lcs -ncmoed -ngld -otd -tbd -td --cache-type-k-draft
        --cache-type-v-draft --cpu-mask-batch-draft --cpu-mask-draft --cpu-range-draft
        --cpu-strict-batch-draft --cpu-strict-draft --ctx-size-draft --device-draft --draft-min --draft-n-min
        --draft-p-min --draft-p-split --gpu-layers-draft --lookup-cache-dynamic --lookup-cache-static
        --n-cpu-moe-draft --n-gpu-layers-draft --override-tensor-draft --poll-batch-draft --poll-draft
        --prio-batch-draft --prio-draft --spec-draft-cpu-mask --spec-draft-cpu-mask-batch
        --spec-draft-cpu-range --spec-draft-cpu-strict --spec-draft-cpu-strict-batch --spec-draft-device
        --spec-draft-n-cpu-moe --spec-draft-n-min --spec-draft-n-ubatch --spec-draft-ncmoe --spec-draft-ngl
        --spec-draft-override-tensor --spec-draft-p-min --spec-draft-p-split --spec-draft-poll
        --spec-draft-poll-batch --spec-draft-prio --spec-draft-prio-batch --spec-draft-sampling
        --spec-draft-threads --spec-draft-threads-batch --spec-draft-type-k --spec-draft-type-v
        --spec-ngram-map-k-min-hits --spec-ngram-map-k-size-m --spec-ngram-map-k-size-n
        --spec-ngram-map-k4v-min-hits --spec-ngram-map-k4v-size-m --spec-ngram-map-k4v-size-n
        --spec-ngram-min-hits --spec-ngram-mod-n-match --spec-ngram-mod-n-max --spec-ngram-mod-n-min
        --spec-ngram-simple-min-hits --spec-ngram-simple-size-m --spec-ngram-simple-size-n --spec-ngram-size-m
        --spec-ngram-size-n --spec-synth-len --spec-synth-rates --threads-batch-draft --threads-draft""",
    ),
    Ignored(
        "They shape llama.cpp's log, or print something about its build.",
        """-v --verbose --log-verbose --log-disable --log-jsonl --no-log-jsonl --log-prefix --no-log-prefix
        --log-timestamps --no-log-timestamps --perf --no-perf --version --license -cl --cache-list
        --completion-bash --list-devices""",
        "-lv --verbosity --log-verbosity --log-colors --log-file --log-prompts-dir --tags",
    ),
    Ignored(
        "They open or close features that Ringlet lacks, so nothing is left open.",
        """-ag -no-ag --agent --no-agent --allow-unauthenticated-tools --connect --props
        --ui-mcp-proxy --no-ui-mcp-proxy --webui-mcp-proxy --no-webui-mcp-proxy
        --ui-mcp-proxy-allow-private-urls --cors-credentials --no-cors-credentials --reuse-port
        --tts-use-guide-tokens""",
        """--connect-code --mcp-servers-config --mcp-servers-json --tools --tools-runtime --slot-save-path
        --path --ui-config --ui-config-file --webui-config --webui-config-file -mv --model-vocoder -hfv -hfrv
        --hf-repo-v -hffv --hf-file-v --tts-lang --tts-voice""",
    ),
    Ignored(
        "They fetch a model or its tensors. A start without either fails by itself.",
        """--embd-gemma-default --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default
        --fim-qwen-7b-spec --fim-qwen-14b-spec --fim-qwen-30b-default --gpt-oss-20b-default
        --gpt-oss-120b-default --vision-gemma-4b-default --vision-gemma-12b-default""",
        "-mu --model-url -dr --docker-repo --ple --shard",
    ),
    Ignored(
        "Use taskset, nice or numactl to place the process.",
        value_flags="""-C --cpu-mask -Cb --cpu-mask-batch -Cr --cpu-range -Crb --cpu-range-batch --cpu-strict
        --cpu-strict-batch --prio --prio-batch --numa""",
        explained=True,
    ),
    Ignored(
        "One device runs the model; use --split N for several, and -ngl or --n-cpu-moe for the CPU's share.",
        "-nkvo --no-kv-offload",
        """-sm --split-mode --rpc -ncffn --n-cpu-ffn --moe-cache-cpu-share""",
        explained=True,
    ),
    Ignored(
        "No token is ever dropped: a full context ends the reply with `length`.",
        "--context-shift",
        "--keep",
        explained=True,
    ),
    Ignored("/slots is always served, and shows no prompt.", "--no-slots", explained=True),
    Ignored("An infill's prefix always comes before its suffix.", "--spm-infill", explained=True),
    Ignored("The model's Jinja template is always used.", "--no-jinja", explained=True),
    Ignored("Control tokens show only in a reply's logprobs.", "-sp --special", explained=True),
    Ignored(
        "A spent budget closes the thinking with no message.",
        value_flags="--reasoning-budget-message",
        explained=True,
    ),
    Ignored("The limits on a client's time are fixed.", value_flags="-to --timeout", explained=True),
    Ignored(
        "The projector runs on the device of the model's last layer.",
        "--no-mmproj-offload",
        "-mmdev --mmproj-device --mtmd-batch-max-tokens",
        explained=True,
    ),
    Ignored("Name a projector on the hub with --mmproj.", value_flags="-mmu --mmproj-url", explained=True),
    Ignored(
        "Ringlet reads no video.", value_flags="--video-ffmpeg-dir --video-fps --video-timestamp-interval"
    ),
    Ignored(
        "The file says whether a model embeds or reranks.",
        "--embedding --embeddings --rerank --reranking",
    ),
    Ignored(
        "Vectors have a length of 1, unless a request to /embedding sets embd_normalize.",
        value_flags="--embd-normalize",
        explained=True,
    ),
    Ignored(
        "A model that finds too little memory evicts idle ones, with no margin.",
        value_flags="--models-memory-margin",
        explained=True,
    ),
    Ignored(
        "Ringlet has no adaptive-p sampler.",
        value_flags="--adaptive-decay --adaptive-target",
        explained=True,
    ),
)
