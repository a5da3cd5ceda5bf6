"""`ringlet serve`."""

import math
import os
import signal
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Context, Option
from typer.core import TyperCommand, TyperOption

from ringlet.cli.engine_flags import engine_flags
from ringlet.cli.flag_groups import flag_groups, option
from ringlet.cli.generation_flags import constraint_flags, reasoning_flags, sampling_flags
from ringlet.cli.llama_variables import translate
from ringlet.cli.sampler_flags import sampler_flags
from ringlet.cli.serve_http import HttpSettings, http_flags
from ringlet.cli.serve_model import ModelSource, model_flags
from ringlet.cli.serve_router import LaunchLine, RouterSettings, router_flags, serve_all
from ringlet.cli.signals import clean_exit_on_signals, handling
from ringlet.cli.split import Split, run_if_follower, start_ranks
from ringlet.config import EngineConfig
from ringlet.errors import InputError
from ringlet.progress import note

if TYPE_CHECKING:
    from ringlet.llm.options import Options
    from ringlet.server.access import AccessPolicy
    from ringlet.text import ChatOptions


class ServeCommand(TyperCommand):
    @property
    def own_flags(self) -> dict[str, int]:
        """The number of values that each of Typer's flags takes."""
        options = [each for each in self.params if isinstance(each, TyperOption)]
        return {name: int(not each.is_flag) for each in options for name in each.opts + each.secondary_opts}

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        line, variables = translate(args, os.environ, self.own_flags)
        if variables:
            note(f"Settings from the environment: {' '.join(variables)}")
        if line.ignored:
            note(f"These flags of llama-server have no effect here: {' '.join(line.ignored)}")
        for explanation, names in line.explanations.items():
            note(f"{' '.join(names)}: {explanation}")
        words = translate(args, {}, self.own_flags)[0].arguments  # These end the whole line.
        ctx.obj = LaunchLine(line.arguments[: len(line.arguments) - len(words)], words, self.own_flags)
        rest = super().parse_args(ctx, line.arguments)  # This comes first, so that --help always works.
        if line.refusals:
            raise InputError(line.refusals[0])
        return rest


@engine_flags()
@flag_groups(
    source=model_flags,
    router=router_flags,
    http=http_flags,
    options=sampling_flags,
    samplers=sampler_flags,
    chat=reasoning_flags,
    constraint=constraint_flags,
)
def serve(
    *,
    ctx: Context,
    source: ModelSource,
    router: RouterSettings,
    http: HttpSettings,
    alias: Annotated[str | None, option(metavar="NAME", help="The model's name in API responses.")] = None,
    sse_ping_interval: Annotated[
        float, Option(min=-1, metavar="S", help="Seconds between a silent stream's keep-alives; -1 is never.")
    ] = 15,
    sleep_idle_seconds: Annotated[
        float | None, option(min=0, max=1e6, metavar="S", help="Unload the model after S idle seconds.")
    ] = None,
    warmup: Annotated[bool, Option(help="Compile the common kernels before opening the port.")] = True,
    replicas: Annotated[
        int | None,
        option(min=1, metavar="N", help="Run N copies of the model on Ray Serve. Needs the ray extra."),
    ] = None,
    ray_address: Annotated[
        str | None, option(metavar="ADDRESS", help="Ray cluster for --replicas.  [default: a private one]")
    ] = None,
    system: Annotated[
        str | None, option(metavar="TEXT", help="System message for chats that begin with none.")
    ] = None,
    options: "Options",
    samplers: "Options",
    constraint: "ChatOptions",
    chat: "ChatOptions",
    reasoning_format: Annotated[
        Literal["auto", "deepseek", "deepseek-legacy", "none"],
        Option(help="Put reasoning in reasoning_content (auto, deepseek), content (none) or both (legacy)."),
    ] = "auto",
    prefill_assistant: Annotated[bool, Option(help="Continue a final assistant message.")] = True,
    skip_chat_parsing: Annotated[bool, Option(help="Leave reasoning and tool calls in the content.")] = False,
    ubatch_size: Annotated[
        int | None,
        option(
            "-ub",
            "--ubatch-size",
            min=1,
            metavar="N",
            help="Maximum prompt tokens per step. If -b is also given, the smaller applies.",
        ),
    ] = None,
    main_gpu: Annotated[int | None, option(metavar="N", help="The GPU that --device auto takes.")] = None,
    media_path: Annotated[
        Path | None,
        option(metavar="DIR", exists=True, file_okay=False, help="Let file:// URLs name pictures in DIR."),
    ] = None,
    media_urls: Annotated[bool, Option(help="Fetch the pictures that requests name by URL.")] = False,
    media_allow_private_urls: Annotated[bool, Option(help="Fetch them from private addresses too.")] = False,
    split: Split = 1,
    config: EngineConfig,
) -> None:
    """Serve one model or all of them over the OpenAI, Anthropic and Ollama APIs, with a chat page.

    llama-server's flags and LLAMA_ARG_* variables are accepted; a note lists those that have no effect. A
    request's own sampling and reasoning fields override the defaults given here.
    """
    run_if_follower(split)
    options |= samplers
    if ray_address is not None and not replicas:
        raise InputError("--ray-address works only with --replicas. Add --replicas N.")
    _warn_if_exposed(http.access)
    if not source.model:
        if alias:
            note("--alias has no effect without a model. Give each its `alias` in --models-preset.")
        return serve_all(router, http, ctx.obj, config)
    if router != RouterSettings():
        note("The --models-* flags have no effect, since a model is named.")

    from ringlet.llm.loaded_model import LoadedModel
    from ringlet.server.engine_client import in_process
    from ringlet.server.launcher import bind_socket, make_server, url_of
    from ringlet.server.pictures import MediaPolicy
    from ringlet.server.replicas import replicated
    from ringlet.server.service import ServerConfig

    step_tokens = min(filter(None, [config.max_prefill_tokens, ubatch_size]), default=None)
    config = config.updated(max_prefill_tokens=step_tokens, kv_offload=True)
    if main_gpu is not None:
        config = _on_gpu(config, main_gpu, is_alone=split == 1 and not replicas)
    load = partial(LoadedModel, config=config, **source._asdict())
    serving = ServerConfig(
        alias,
        options,
        chat,
        sleep_idle_seconds or None,
        warmup,
        ping_seconds=sse_ping_interval if sse_ping_interval > 0 else math.inf,
        reasoning_format=reasoning_format,
        prefill_assistant=prefill_assistant,
        constraint=constraint,
        system=system,
        parse_replies=not skip_chat_parsing,
        media=MediaPolicy(media_path, media_urls, media_allow_private_urls),
    )
    with (
        clean_exit_on_signals(),
        closing(bind_socket(http.access.host, http.port)) as socket,
        ExitStack() as stack,
    ):
        ranks = stack.enter_context(start_ranks(split, config, replicas=replicas))
        client = stack.enter_context(
            replicated(load, serving, replicas, ray_address)
            if replicas
            else in_process(partial(load, ranks=ranks), serving)
        )
        server = make_server(client, http.access, prefix=http.prefix, page=http.page)

        def stop(*_: object) -> None:
            server.should_exit = True

        if ranks:
            ranks.on_break(stop)
        # uvicorn raises a signal again once it has shut down, and that is no failure.
        with handling(signal.SIGTERM, stop), handling(signal.SIGINT, stop):
            socket.listen()
            note(f"Serving {client.name} at {url_of(socket)}{http.prefix}")
            server.run([socket])


def _warn_if_exposed(access: "AccessPolicy") -> None:
    from ringlet.server.access import is_loopback

    if is_loopback(access.host):
        return
    if os.environ.get("LLAMA_ARG_HOST", "").strip() == access.host != "":
        note(f"Warning: LLAMA_ARG_HOST opens this server to other machines, at {access.host}.", loud=True)
    if not access.keys:
        note(f"Warning: anyone who can reach {access.host} may use this server. Set --api-key.", loud=True)


def _on_gpu(config: EngineConfig, gpu: int, *, is_alone: bool) -> EngineConfig:
    import torch

    if is_alone and config.device in ("auto", "cuda") and 0 <= gpu < torch.cuda.device_count():
        return config.updated(device=f"cuda:{gpu}")
    note(f"--main-gpu {gpu} has no effect: there is no such GPU, or another flag chooses the devices.")
    return config
