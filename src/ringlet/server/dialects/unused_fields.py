"""What becomes of a request's fields that no dialect reads: harmless, refused by name, or logged."""

import logging
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from ringlet.errors import InputError

MAX_LOGGED = 32  # lines for one list of names

_HARMLESS = {
    "The router reads it, or one model is served": "model",
    "They are labels": "user metadata safety_identifier service_tier speed inference_geo client_metadata",
    "Only /v1/responses stores anything": "store",
    "The prefix cache needs no hints": "cache_control prompt_cache_key prompt_cache_options "
    "prompt_cache_retention id_slot n_cache_reuse",
    "A full context is an error, and never shifts": "n_keep n_discard",
    "They change only the speed": "prediction backend_sampling",
}
HARMLESS = frozenset(name for names in _HARMLESS.values() for name in names.split())


class Refusal(NamedTuple):
    remedy: str
    applies: Callable[[Any, Mapping[str, Any]], bool] = lambda value, body: True  # to a value that is set


_REFUSALS = {
    "functions": Refusal("send tools"),
    "function_call": Refusal("send tool_choice", lambda value, body: value not in ("auto", "none")),
    "audio": Refusal("this model writes only text"),
    "modalities": Refusal("this model writes only text", lambda value, body: value != ["text"]),
    "suffix": Refusal("send it to /v1/completions"),
    "best_of": Refusal(
        "ask for n replies with logprobs", lambda value, body: value not in (1, body.get("n"))
    ),
    "use_beam_search": Refusal("ask for n replies with logprobs"),
    "previous_response_id": Refusal("send it to /v1/responses"),
    "conversation": Refusal("send the history, or previous_response_id"),
    "prompt": Refusal("no prompt is stored, so send its text", lambda value, body: isinstance(value, dict)),
    "background": Refusal("wait for the response, or stream it"),
    "guided_json guided_choice guided_regex guided_grammar structured_outputs": Refusal(
        "send response_format or grammar"
    ),
    "grammar_lazy": Refusal("a grammar applies from the answer's first token"),
    "allowed_token_ids bad_words": Refusal("send logit_bias"),
    "min_tokens": Refusal("send ignore_eos", lambda value, body: not body.get("ignore_eos")),
    "chat_template": Refusal("start the server with --chat-template"),
}
REFUSALS = {name: refusal for names, refusal in _REFUSALS.items() for name in names.split()}


def check_unused(body: Mapping[str, Any], used: Collection[str]) -> None:
    """Refuse a field without which the answer would be wrong, and log the others that may matter."""
    unused = [name for name, value in body.items() if value and name not in used and name not in HARMLESS]
    for name in unused:
        if (refusal := REFUSALS.get(name)) and refusal.applies(body[name], body):
            raise InputError(f"{name} is not supported; {refusal.remedy}.")
    log_left_out("field", [name for name in unused if name not in REFUSALS])


def log_left_out(what: str, names: Collection[str]) -> None:
    for name in islice(dict.fromkeys(names), MAX_LOGGED):
        _log_once(what, name[:80])


@lru_cache(1024)
def _log_once(what: str, name: str) -> None:
    logging.getLogger("ringlet.server").warning(
        "A request's %s %r is not supported, and is left out.", what, name
    )
