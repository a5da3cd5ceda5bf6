// peer MODEL.gguf LORA.gguf ID...  writes llama.cpp's logits to stdout, as float32. LORA.gguf may be "".
#include <stdio.h>
#include <stdlib.h>

#include "llama.h"

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int argc, char **argv) {
    int count = argc - 3;
    llama_log_set(log_errors, NULL);
    ggml_backend_load_all();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return 1;

    struct llama_adapter_lora *lora = *argv[2] ? llama_adapter_lora_init(model, argv[2]) : NULL;
    if (*argv[2] && !lora) return 1;

    struct llama_context_params options = llama_context_default_params();
    options.n_ctx = options.n_batch = count > 256 ? count : 256;
    options.n_threads = options.n_threads_batch = 1;
    options.type_k = options.type_v = GGML_TYPE_F32;  // as in our reference
    options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = llama_init_from_model(model, options);
    if (!context || (lora && llama_set_adapters_lora(context, &lora, 1, &(float){1}))) return 1;

    struct llama_batch batch = llama_batch_init(count, 0, 1);
    for (int i = 0; i < count; i++) {
        batch.token[i] = atoi(argv[3 + i]);
        batch.pos[i] = i;
        batch.n_seq_id[i] = batch.logits[i] = 1;
        batch.seq_id[i][0] = 0;
    }
    batch.n_tokens = count;
    if (llama_decode(context, batch)) return 1;
    size_t size = (size_t)count * llama_vocab_n_tokens(llama_model_get_vocab(model));
    return fwrite(llama_get_logits(context), sizeof(float), size, stdout) != size;
}
