"""The flags of llama-server, current and past, that Ringlet accepts and ignores."""

SWITCHES = """
-ag -bs -cl -cmoed -dio -e -kvo -ndio -nkvo -no-ag -no-kvu -nocb -nr -sp -v --agent
--allow-unauthenticated-tools --backend-sampling --cache-idle-slots --cache-list --check-tensors
--completion-bash --connect --context-shift --cors-credentials --cpu-moe-draft --direct-io
--embd-gemma-default --embedding --embeddings --escape --fim-qwen-1.5b-default --fim-qwen-14b-spec
--fim-qwen-30b-default --fim-qwen-3b-default --fim-qwen-7b-default --fim-qwen-7b-spec --gpt-oss-120b-default
--gpt-oss-20b-default --ignore-eos --kv-offload --license --list-devices --log-disable --log-jsonl
--log-prefix --log-timestamps --log-verbose --lora-init-without-apply --media-allow-private-urls --mlock
--mmap --mmproj-auto --mmproj-offload --models-autoload --no-agent --no-cache-idle-slots --no-cont-batching
--no-cors-credentials --no-direct-io --no-escape --no-host --no-jinja --no-kv-offload --no-kv-unified
--no-log-jsonl --no-log-prefix --no-log-timestamps --no-mmap --no-mmproj --no-mmproj-auto
--no-mmproj-offload --no-models-autoload --no-op-offload --no-perf --no-repack --no-skip-chat-parsing
--no-slots --no-spec-draft-backend-sampling --no-ui --no-ui-mcp-proxy --no-webui --no-webui-mcp-proxy
--offline --op-offload --perf --props --repack --rerank --reranking --reuse-port --skip-chat-parsing --slots
--spec-default --spec-draft-backend-sampling --spec-draft-cpu-moe --special --spm-infill --swa-full
--tts-use-guide-tokens --ui --ui-mcp-proxy --ui-mcp-proxy-allow-private-urls --verbose --version
--vision-gemma-12b-default --vision-gemma-4b-default --webui --webui-mcp-proxy
"""

VALUE_FLAGS = """
-C -Cb -Cbd -cd -Cd -cms -cpent -Cr -Crb -Crd -ctkd -ctvd -ctxcp -devd -dr -dt -fa -fit -fitc -fitt -hffv
-hfrv -hft -hfv -j -jf -l -lcd -lcs -lm -lv -lzm -mg -mm -mmdev -mmu -mu -mv -ncffn -ncmoed -ngld -ot -otd
-r -sm -sps -tb -tbd -td -to -ts --adaptive-decay --adaptive-target --api-prefix --cache-reuse
--cache-type-k-draft --cache-type-v-draft --chat-template --checkpoint-every-n-tokens --checkpoint-min-step
--connect-code --cors-headers --cors-methods --cpu-mask --cpu-mask-batch --cpu-mask-batch-draft
--cpu-mask-draft --cpu-range --cpu-range-batch --cpu-range-draft --cpu-strict --cpu-strict-batch
--cpu-strict-batch-draft --cpu-strict-draft --ctx-checkpoints --ctx-size-draft --defrag-thold --device-draft
--docker-repo --draft-min --draft-n-min --draft-p-min --draft-p-split --dry-allowed-length --dry-base
--dry-multiplier --dry-penalty-last-n --dry-sequence-breaker --dynatemp-exp --dynatemp-range
--embd-normalize --fit --fit-ctx --fit-target --flash-attn --gpu-layers-draft --grammar --grammar-file
--hf-file-v --hf-repo-v --hf-token --image-max-tokens --image-min-tokens --json-schema --json-schema-file
--keep --kv-unified-per-slot --lazy-mode --load-mode --log-colors --log-file --log-prompts-dir
--log-verbosity --logit-bias --lookup-cache-dynamic --lookup-cache-static --main-gpu --mcp-servers-config
--mcp-servers-json --media-path --mirostat --mirostat-ent --mirostat-lr --mmproj --mmproj-device
--mmproj-url --model-url --model-vocoder --models-dir --models-max --models-memory-margin --models-preset
--moe-cache-cpu-share --moe-cache-mib --mtmd-batch-max-tokens --n-cpu-ffn --n-cpu-moe-draft
--n-gpu-layers-draft --numa --override-kv --override-tensor --override-tensor-draft --path --ple --poll
--poll-batch --poll-batch-draft --poll-draft --pooling --prio --prio-batch --prio-batch-draft --prio-draft
--reasoning-budget-message --reverse-prompt --rope-freq-base --rope-freq-scale --rope-scale --rope-scaling
--rpc --sampler-seq --samplers --sampling-seq --shard --slot-prompt-similarity --slot-save-path
--spec-draft-cpu-mask --spec-draft-cpu-mask-batch --spec-draft-cpu-range --spec-draft-cpu-strict
--spec-draft-cpu-strict-batch --spec-draft-device --spec-draft-n-cpu-moe --spec-draft-n-min
--spec-draft-n-ubatch --spec-draft-ncmoe --spec-draft-ngl --spec-draft-override-tensor --spec-draft-p-min
--spec-draft-p-split --spec-draft-poll --spec-draft-poll-batch --spec-draft-prio --spec-draft-prio-batch
--spec-draft-sampling --spec-draft-threads --spec-draft-threads-batch --spec-draft-type-k
--spec-draft-type-v --spec-ngram-map-k-min-hits --spec-ngram-map-k-size-m --spec-ngram-map-k-size-n
--spec-ngram-map-k4v-min-hits --spec-ngram-map-k4v-size-m --spec-ngram-map-k4v-size-n --spec-ngram-min-hits
--spec-ngram-mod-n-match --spec-ngram-mod-n-max --spec-ngram-mod-n-min --spec-ngram-simple-min-hits
--spec-ngram-simple-size-m --spec-ngram-simple-size-n --spec-ngram-size-m --spec-ngram-size-n
--spec-synth-len --spec-synth-rates --split-mode --sse-ping-interval --swa-checkpoints --tags --tensor-split
--threads-batch --threads-batch-draft --threads-draft --threads-http --timeout --tools --tools-runtime
--top-n-sigma --top-nsigma --tts-lang --tts-voice --typical --typical-p --ui-config --ui-config-file
--verbosity --video-ffmpeg-dir --video-fps --video-timestamp-interval --webui-config --webui-config-file
--xtc-probability --xtc-threshold --yarn-attn-factor --yarn-beta-fast --yarn-beta-slow --yarn-ext-factor
--yarn-orig-ctx
"""
