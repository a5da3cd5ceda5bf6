"""`ringlet serve`."""

import json
import os
import signal
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option
from typer.core import TyperCommand

from ringlet.cli.adapters import Adapters, adapter_scales
from ringlet.cli.engine_flags import engine_flags
from ringlet.cli.llama_flags import resolve
from ringlet.cli.signals import clean_exit_on_signals, handling
from ringlet.cli.split import Split, run_if_follower, start_ranks
from ringlet.cli.text_input import read_text
from ringlet.config import EngineConfig
from ringlet.errors import InputError
from ringlet.progress import note


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ours, ignored = resolve(args)
        if ignored:
            note(f"These flags of llama-server have no effect here: {' '.join(ignored)}")
        return super().parse_args(ctx, ours)


def _option(*names: str, metavar: str, help: str, **more: Any) -> Any:
    return Option(*names, metavar=metavar, help=help, show_default=False, **more)


@engine_flags()
def serve(
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="A GGUF file, hub name or checkpoint.", show_default=False)
    ] = None,
    path: Annotated[str | None, _option("-m", "--model", metavar="MODEL", help="The model to serve.")] = None,
    repo: Annotated[
        str | None, _option("-hf", "--hf-repo", metavar="REPO", help="Serve owner/repo[:QUANT] from the hub.")
    ] = None,
    hf_file: Annotated[
        str | None, _option(metavar="FILE", help="The GGUF file to use from --hf-repo.")
    ] = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, Option(min=0, max=65535, metavar="N", help="Port to listen on; 0 takes a free one.")
    ] = 8080,
    alias: Annotated[str | None, _option(metavar="NAME", help="The model's name in API responses.")] = None,
    api_key: Annotated[
        list[str] | None,
        _option(
            metavar="KEYS",
            help="API keys, comma-separated or repeated.  [default: RINGLET_API_KEY, LLAMA_API_KEY]",
        ),
    ] = None,
    api_key_file: Annotated[
        list[Path] | None,
        _option(metavar="FILE", help="A file of API keys, one per line; # starts a comment."),
    ] = None,
    cors_origins: Annotated[
        str, _option(metavar="SITES", help="Origins that CORS allows: comma-separated, or *.")
    ] = "",
    ubatch_size: Annotated[
        int | None,
        _option(
            "-ub",
            "--ubatch-size",
            min=1,
            metavar="N",
            help="Maximum prompt tokens per step. If -b is also given, the smaller applies.",
        ),
    ] = None,
    cache_prompt: Annotated[bool, Option(help="Use the prefix cache, for requests that do not say.")] = True,
    sleep_idle_seconds: Annotated[
        float | None, _option(min=0, max=1e6, metavar="S", help="Unload the model after S idle seconds.")
    ] = None,
    warmup: Annotated[bool, Option(help="Compile all kernels before opening the port.")] = True,
    replicas: Annotated[
        int | None,
        _option(min=1, metavar="N", help="Run N copies of the model on Ray Serve. Needs the ray extra."),
    ] = None,
    ray_address: Annotated[
        str | None, _option(metavar="ADDRESS", help="Ray cluster for --replicas.  [default: a private one]")
    ] = None,
    chat_template_file: Annotated[Path | None, _option(metavar="FILE", help="Jinja chat template.")] = None,
    chat_template_kwargs: Annotated[str, _option(metavar="JSON", help="Chat template variables.")] = "{}",
    reasoning: Annotated[
        Literal["on", "off", "auto"], Option(help="Whether the model reasons, for requests that do not say.")
    ] = "auto",
    reasoning_effort: Annotated[
        str | None, _option(metavar="LEVEL", help="Default reasoning effort, from none and low to max.")
    ] = None,
    reasoning_budget: Annotated[int | None, _option(metavar="N", help="Maximum reasoning tokens.")] = None,
    reasoning_format: Annotated[
        Literal["auto", "deepseek", "deepseek-legacy", "none"],
        Option(help="Put reasoning in reasoning_content (auto, deepseek), content (none) or both (legacy)."),
    ] = "auto",
    prefill_assistant: Annotated[bool, Option(help="Continue a final assistant message.")] = True,
    reasoning_preserve: Annotated[
        bool | None, Option(help="Keep earlier turns' reasoning, if the template can.", show_default=False)
    ] = None,
    max_tokens: Annotated[
        int | None, _option("-n", "--max-tokens", min=1, metavar="N", help="Default maximum reply tokens.")
    ] = None,
    temp: Annotated[float | None, _option(metavar="T", help="Default sampling temperature.")] = None,
    top_k: Annotated[int | None, _option(metavar="K", help="Default top-k cutoff; 0 is off.")] = None,
    top_p: Annotated[float | None, _option(metavar="P", help="Default top-p mass; 1 is off.")] = None,
    min_p: Annotated[float | None, _option(metavar="P", help="Default min-p cutoff; 0 is off.")] = None,
    repeat_penalty: Annotated[float | None, _option(metavar="X", help="Default repetition penalty.")] = None,
    presence_penalty: Annotated[float | None, _option(metavar="X", help="Default presence penalty.")] = None,
    frequency_penalty: Annotated[
        float | None, _option(metavar="X", help="Default frequency penalty.")
    ] = None,
    repeat_last_n: Annotated[int | None, _option(metavar="N", help="Penalize the last N tokens.")] = None,
    seed: Annotated[int | None, _option(metavar="N", help="Default random seed.")] = None,
    lora: Adapters = None,
    split: Split = 1,
    *,
    config: EngineConfig,
) -> None:
    """Serve a model over the OpenAI and Anthropic APIs, with a chat page.

    llama-server's flags are accepted; a note lists those that have no effect. A request's own sampling and
    reasoning fields override the defaults given here.
    """
    run_if_follower(split)
    if repo and hf_file:
        repo = f"{repo.partition(':')[0]}/{hf_file}"
    names = [name for name in (model, path, repo) if name]
    if len(names) != 1:
        raise InputError("Name one model: as MODEL, or with -m or -hf.")
    if ray_address is not None and not replicas:
        raise InputError("--ray-address works only with --replicas. Add --replicas N.")
    keys = _keys(api_key or [], api_key_file or [])
    variables = _json_object(chat_template_kwargs)
    template = read_text(chat_template_file) if chat_template_file else None

    from ringlet.llm.loaded_model import LoadedModel
    from ringlet.llm.options import Options, resolve_options
    from ringlet.server.engine_client import in_process
    from ringlet.server.guards import AccessPolicy, is_loopback
    from ringlet.server.launcher import bind_socket, make_server, url_of
    from ringlet.server.replicas import replicated
    from ringlet.server.service import ServerConfig
    from ringlet.text import ChatOptions, resolve_chat_params

    options = Options(
        max_tokens=max_tokens, temperature=temp, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed,
        repeat_penalty=repeat_penalty, presence_penalty=presence_penalty, frequency_penalty=frequency_penalty,
        repeat_last_n=repeat_last_n, cache_prompt=cache_prompt,
    )  # fmt: skip
    chat = ChatOptions(
        thinking={"on": True, "off": False}.get(reasoning),
        reasoning_effort=reasoning_effort,
        reasoning_budget=reasoning_budget,
        chat_template_kwargs=({} if reasoning_preserve is None else {"preserve_thinking": reasoning_preserve})
        | variables,
    )
    resolve_chat_params(chat)
    resolve_options(options)  # refuses a bad option before any download
    if not (keys or is_loopback(host)):
        note(f"Warning: anyone who can reach {host} may use this server. Set --api-key.")
    step_tokens = min(filter(None, [config.max_prefill_tokens, ubatch_size]), default=None)
    config = config.updated(max_prefill_tokens=step_tokens, kv_offload=True)
    load = partial(LoadedModel, model=names[0], config=config, lora=adapter_scales(lora), template=template)
    serving = ServerConfig(
        alias,
        options,
        chat,
        sleep_idle_seconds or None,
        warmup,
        reasoning_format=reasoning_format,
        prefill_assistant=prefill_assistant,
    )
    with clean_exit_on_signals(), closing(bind_socket(host, port)) as socket, ExitStack() as stack:
        ranks = stack.enter_context(start_ranks(split, config, replicas=replicas))
        client = stack.enter_context(
            replicated(load, serving, replicas, ray_address)
            if replicas
            else in_process(partial(load, ranks=ranks), serving)
        )
        server = make_server(client, AccessPolicy(keys, _listed(cors_origins), host))

        def stop(*_: object) -> None:
            server.should_exit = True

        if ranks:
            ranks.on_break(stop)
        # uvicorn raises a signal again once it has shut down, and that is no failure.
        with handling(signal.SIGTERM, stop), handling(signal.SIGINT, stop):
            socket.listen()
            note(f"Serving {client.name} at {url_of(socket)}")
            server.run([socket])


def _listed(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _keys(given: list[str], files: list[Path]) -> list[str]:
    """Collect the API keys. The variables are read here, since Typer would split them at spaces."""
    given = given or [*filter(None, map(os.environ.get, ("RINGLET_API_KEY", "LLAMA_API_KEY")))][:1]
    lines = [line.strip() for file in files for line in read_text(file).split("\n")]
    keys = _listed(",".join(given)) + [line for line in lines if line and not line.startswith("#")]
    if not keys and (given or files):
        raise InputError("The API key is empty. Give one, or leave out the flag to serve without.")
    return keys


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise InputError('--chat-template-kwargs takes a JSON object, such as {"enable_thinking": false}.')
