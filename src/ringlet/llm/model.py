"""The public Python API: `load` and `Model`."""

import operator
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

from ringlet.config import EngineConfig
from ringlet.errors import InputError
from ringlet.llm.generation import Reply
from ringlet.llm.loaded_model import LoadedModel
from ringlet.llm.options import ChatCallOptions, EngineOptions, Options, split_options
from ringlet.llm.pooling import check_dimensions, normalized, relevance
from ringlet.models import Task
from ringlet.text import Message, TokenLimit, resolve_chat_params
from ringlet.text import Prompt as Encoded
from ringlet.weights import AdapterScales

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Prompt = str | Sequence[int]


def load(
    model: str | os.PathLike[str],
    *,
    device: "str | torch.device" = "auto",
    context: int | None = None,
    gpu_layers: int | None = None,
    lora: AdapterScales | None = None,
    **options: Unpack[EngineOptions],
) -> "Model":
    """Load a GGUF file, a hub model (`owner/repo[:QUANT]`, `owner/repo/FILE.gguf`) or a checkpoint.

    `device` is "auto", "cpu", "cuda[:N]" or "webgpu[:N]". `context` is the most tokens of a prompt plus its
    reply, in tokens. `gpu_layers` is the number of layers on the GPU; the rest run on the CPU. For both, None
    means as many as fit. `lora` is an adapter's path, or a dict of such paths and their scales.
    The other `options`, such as `cache_type_k` and `threads`, are listed in docs/python.md. Each overrides
    its `RINGLET_*` variable.
    """
    config = EngineConfig.parse(device=device, context=context, gpu_layers=gpu_layers, **options)
    return Model(LoadedModel(model, config, lora=lora))


class Model:
    """A loaded model, made by `load`. Threads may share it; calls that overlap run as one batch.

    `generate`, `chat` and `stream` take the options `max_tokens`, `stop`, `temperature`, `top_k`, `top_p`,
    `min_p`, `repeat_penalty`, `presence_penalty`, `frequency_penalty`, `repeat_last_n`, `seed`, `logit_bias`,
    `ignore_eos`, `stop_token_ids`, `cache_prompt`, and those of the further samplers in docs/python.md.
    A chat also takes `tools`, `tool_choice`, `parallel_tool_calls`, `response_format`, `grammar`, `thinking`,
    `reasoning_effort`, `reasoning_budget` and `chat_template_kwargs`.
    Sampling settings that a call leaves out come from the file, else from llama.cpp's defaults.
    """

    def __init__(self, model: LoadedModel, /) -> None:
        self._model, self._limit = model, TokenLimit.of_context(model.context)

    @overload
    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Unpack[Options]) -> list[Reply]: ...
    def generate(self, prompt: Any, **options: Unpack[Options]) -> Reply | list[Reply]:
        """Continue text or token ids, with no template. A list of prompts runs as one batch."""
        if isinstance(prompt, list | tuple) and not any(map(_is_id, prompt)):
            return self._replies([self._encode(each) for each in prompt], options)
        return self._replies([self._encode(prompt)], options)[0]

    def chat(self, messages: Sequence[Message], **options: Unpack[ChatCallOptions]) -> Reply:
        """Answer messages such as `{"role": "user", "content": "Hello"}`, using the file's chat template."""
        prompt, sampling = self._chat_prompt(messages, options)
        return self._replies([prompt], sampling)[0]

    def stream(
        self, prompt: Prompt | Sequence[Message], **options: Unpack[ChatCallOptions]
    ) -> Generator[str, None, None]:
        """Yield a reply's text as it is generated: as `chat` does for messages, else as `generate` does."""
        messages: Any = prompt
        is_chat = isinstance(prompt, list | tuple) and any(isinstance(each, Mapping) for each in prompt)
        pieces = self._pieces(
            *(self._chat_prompt(messages, options) if is_chat else (self._encode(prompt), options))
        )
        next(pieces)  # submits now, so that a bad call fails here rather than at the first read
        return pieces

    def embed(
        self,
        texts: str | Iterable[Prompt],
        *,
        dimensions: int | None = None,
        normalize: bool = True,
        truncate: bool = False,
    ) -> "Tensor":
        """Return float32 embeddings `[len(texts), width]` on the CPU, or `[width]` for one string.

        Each has a length of 1, unless `normalize` is false. `dimensions` keeps only the first so many.
        A text longer than the context is an error, unless `truncate` is set.
        """
        model = self._model
        check_dimensions(dimensions, model.output_width)
        inputs = [each if isinstance(each, str) else _as_ids(each) for each in _as_list(texts)]
        vectors = model.driver.pool(model.embedding_batch(inputs, truncate=truncate))[:, :dimensions]
        rows = _as_tensor(normalized(vectors) if normalize else vectors.copy())
        return rows[0] if isinstance(texts, str) else rows

    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> list[float]:
        """Return each document's relevance to the query, in the documents' order. Higher is better."""
        model, listed = self._model, _as_list(documents)
        if not all(isinstance(text, str) for text in (query, *listed)):
            raise InputError("The query and each document must be a string.")
        return relevance(model.driver.pool(model.reranking_batch(query, listed, truncate=truncate)))

    def tokenize(self, text: str) -> list[int]:
        """Return the ids that `generate` would use for this text, including BOS if the model adds one."""
        if not isinstance(text, str):
            raise InputError(f"Cannot tokenize a {type(text).__name__}. Give a string.")
        return self._model.tokenizer.encode(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        """Return the text of token ids, undoing `tokenize`."""
        return self._model.tokenizer.decode(_as_ids(ids))

    def logits(self, ids: Sequence[int]) -> "Tensor":
        """Return float32 logits `[len(ids), vocabulary]` on the CPU. Row i is for the token after ids[i]."""
        return _as_tensor(self._model.driver.logits(_as_ids(ids)))

    def close(self) -> None:
        """Free the weights and caches. Closing again does nothing."""
        self._model.driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        model = self._model
        return f"<ringlet.Model {model.path.name} on {model.hardware}, context {model.context}>"

    def _encode(self, prompt: object) -> Encoded:
        encode, limit = self._model.tokenizer.encode, self._limit
        return Encoded(encode(prompt, limit) if isinstance(prompt, str) else _as_ids(prompt))

    def _chat_prompt(self, messages: Sequence[Message], options: ChatCallOptions) -> tuple[Encoded, Options]:
        """Build the prompt. A seed turns prefix caching off by default, since caching changes rounding."""
        self._model.driver.check_process()
        self._model.task.require(Task.GENERATE)
        sampling, chat = split_options(options)
        if sampling.get("cache_prompt") is None:
            sampling["cache_prompt"] = sampling.get("seed") is None
        return self._model.prompter.chat(messages, resolve_chat_params(chat), limit=self._limit), sampling

    def _replies(self, prompts: list[Encoded], options: Options) -> list[Reply]:
        driver = self._model.driver
        with driver.generating(prompts, self._model.generation_params(options)) as batch:
            for generation in batch:
                for _ in driver.pieces(generation):
                    pass
        return [generation.reply() for generation in batch]

    def _pieces(self, prompt: Encoded, options: Options) -> Generator[str, None, None]:
        """Yield an empty string once the prompt is submitted, then the reply's text."""
        driver = self._model.driver
        with driver.generating([prompt], self._model.generation_params(options)) as (generation,):
            yield ""
            yield from driver.pieces(generation)


def _as_tensor(array: Any) -> "Tensor":
    import torch

    return torch.from_numpy(array)


def _as_list(texts: Any) -> list[Any]:
    if not isinstance(texts, Iterable):
        raise InputError(f"Cannot read texts from a {type(texts).__name__}. Give a list of strings.")
    return [texts] if isinstance(texts, str) else list(texts)


def _is_id(value: object) -> bool:
    """Accept Python integers, and NumPy or PyTorch scalars."""
    return isinstance(value, int) or getattr(value, "ndim", None) == 0


def _as_ids(values: Any) -> list[int]:
    try:
        if not isinstance(values, str | bytes):
            return [operator.index(value) for value in values]
    except TypeError:
        pass
    raise InputError(
        "These are not token ids. Give a flat list of integers; "
        "text goes to generate() or tokenize(), and messages to chat()."
    )
