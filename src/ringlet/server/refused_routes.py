"""The routes of llama-server and Ollama that Ringlet lacks. Each gets a 501 that names the cause."""

_REASONS = {
    "POST /api/create /api/copy": "define a model in --models-preset",
    "POST /api/push /api/blobs/{digest}": "Ringlet uploads and receives no model files",
    "POST /api/pull": "start the server with no model, or run `ringlet pull`",
    "DELETE /api/delete": "start the server with no model, or run `ringlet rm`",
    "POST /slots/{id}": "the prefix cache keeps prompts by itself, and with --cache-dir on disk too",
    "POST /props": "settings are fixed at the start",
    "POST /models": "use /api/pull or `ringlet pull`",
    "DELETE /models": "use /api/delete or `ringlet rm`",
    "GET /models/sse": "poll /models",
    "POST /v1/audio/transcriptions": "Ringlet reads no sound",
    "GET,POST /tools /cors-proxy": "Ringlet runs no tools, and calls no other server",
    "GET,POST,DELETE /api/status /api/me /api/signout /api/user/{rest:path} /api/experimental/{rest:path}": (
        "Ringlet has no cloud"
    ),
}
REFUSED = {
    (method, path): reason
    for key, reason in _REASONS.items()
    for method in key.split()[0].split(",")
    for path in key.split()[1:]
}
