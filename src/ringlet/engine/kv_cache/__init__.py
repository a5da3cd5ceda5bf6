"""The KV cache for paged attention: a pool of pages (vLLM's blocks), the prefix cache and sliding windows."""
