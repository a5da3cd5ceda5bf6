"""A model that is ready to answer: its file, tokenizer, chat template and engine."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ringlet.backends.registry import open_backend
from ringlet.config import EngineConfig
from ringlet.engine import Engine
from ringlet.engine.planning.spec_costs import spec_method
from ringlet.errors import DeviceError, InputError, ModelError
from ringlet.gguf.read_ahead import reading_ahead
from ringlet.hub import locate_model, open_adapters
from ringlet.hub.locate import local_path
from ringlet.llm.driver import Driver
from ringlet.llm.options import GenerationParams, Options, recommended_options, resolve_options
from ringlet.llm.pooling import PoolingBatch
from ringlet.models import Task
from ringlet.progress import note
from ringlet.projector import open_projector
from ringlet.text import ChatFormat, PromptBuilder, Tokenizer
from ringlet.text.pooling_prompts import PoolingPromptBuilder
from ringlet.weights import AdapterScales, WeightFile

if TYPE_CHECKING:
    from ringlet.llm.split.leader import Leader


class LoadedModel:
    def __init__(
        self,
        model: str | os.PathLike[str],
        config: EngineConfig,
        *,
        lora: AdapterScales | None = None,
        template: str | None = None,
        ranks: "Leader | None" = None,
    ) -> None:
        # Quick refusals come first: nobody should wait for a download to learn that the GPU is unusable.
        with reading_ahead(local_path(model)):  # A GPU's back end takes seconds to import PyTorch.
            backend, config = (
                ranks.open(os.fspath(model), lora, config) if ranks else (open_backend(config), config)
            )
        self.config, self._adapters = config, open_adapters(lora)
        wants_projector = not (config.mmproj or config.no_mmproj or ranks)
        file = WeightFile(locate_model(model, projector=wants_projector), self._adapters, config)
        self.path = file.path
        self.adapter_paths = [each.path for each in self._adapters]
        self.lora_scales = tuple(each.scale for each in self._adapters)  # for requests that choose none
        self.tokenizer = Tokenizer(file.metadata)
        self.chat_format = ChatFormat(file.metadata, self.tokenizer, template)
        sight = open_projector(file, self.tokenizer.vocabulary, config, is_split=ranks is not None)
        file.projector, tiler = sight or (None, None)
        self.sees_pictures, self.projector = bool(sight), file.projector
        self.prompter = PromptBuilder(self.chat_format, self.tokenizer, tiler)
        self._recommended = recommended_options(file.metadata)
        vocabulary, draft = self.tokenizer.vocabulary, self._open_draft_model()
        paths = [part.path for each in (file, draft, file.projector) if each for part in each.parts]
        self._stamps = {path: _stamp(path) for path in (*paths, *(each.path for each in self._adapters))}
        self._make_engine = partial(
            Engine,
            backend=backend,
            allowed_token_mask=vocabulary.allowed_token_mask(),
            draft_file=draft,
            pipeline=ranks,
        )
        engine = self._make_engine(file, config=config)
        self.context, self.hardware = engine.context, engine.hardware
        self.task, self.output_width = engine.task, engine.output_width
        self._vocabulary_size = engine.vocabulary
        self._slots, self.gpu_layers = engine.occupancy().slots, engine.gpu_layers
        self.driver = Driver(engine, vocabulary)

    def reload(self) -> None:
        """Load the weights again after the driver was closed. The context stays, since clients know it."""
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:  # Its weights may not suit the tokenizer and template that were kept.
                raise ModelError(f"{path.name} has changed or gone since it was loaded. Restart the server.")
        file = WeightFile(self.path, self._adapters, self.config)
        file.projector, config = self.projector, replace(self.config, context=self.context)
        with suppress(DeviceError):  # Left to choose, a full context would get an eighth of the slots.
            as_before = replace(config, max_num_seqs=self._slots, gpu_layers=self.gpu_layers)
            return self.driver.reopen(self._make_engine(file, config=as_before))
        self.driver.reopen(self._make_engine(file, config=config))

    def require_sight(self) -> None:
        if not self.sees_pictures:
            raise InputError(
                f"{self.path.name} cannot see pictures. Run a model that can, with its projector."
            )

    def generation_params(self, *layers: Options) -> GenerationParams:
        """Resolve options over those that the file recommends. Later layers override earlier ones."""
        ends = self.tokenizer.vocabulary.end_tokens
        return resolve_options(self._recommended, *layers, end_tokens=ends, lora_scales=self.lora_scales)

    def embedding_batch(self, inputs: Sequence[str | Sequence[int]], *, truncate: bool) -> PoolingBatch:
        self.task.require(Task.EMBED)
        prompts = PoolingPromptBuilder(self.tokenizer, self.context, truncate=truncate).texts(inputs)
        size = self._vocabulary_size
        for index, (ids, _) in enumerate(prompts):
            if not 0 <= min(ids) <= max(ids) < size:
                raise InputError(
                    f"Input {index} has an id outside 0 to {size - 1}; give text, or this model's ids."
                )
        return PoolingBatch(prompts, self.output_width, self.lora_scales)

    def reranking_batch(self, query: str, documents: Sequence[str], *, truncate: bool) -> PoolingBatch:
        self.task.require(Task.RERANK)
        builder = PoolingPromptBuilder(self.tokenizer, self.context, truncate=truncate)
        answers_yes_or_no = self.output_width == 2
        pairs = builder.pairs(query, documents, templated=answers_yes_or_no)
        return PoolingBatch(pairs, self.output_width, self.lora_scales)

    def _open_draft_model(self) -> WeightFile | None:
        if self.config.spec_type == "unsupported":
            note("Ringlet has no drafts from an EAGLE model, so --spec-type and -md have no effect.")
        elif self.config.model_draft and self.config.spec_type not in ("auto", "model"):
            note(f"With --spec-type {self.config.spec_type}, -md has no effect.")
        if spec_method(self.config, has_mtp=False) != "model":
            return None
        if not self.config.model_draft:
            raise InputError("Drafts from a model need one. Name it with -md, or model_draft.")
        file = WeightFile(locate_model(self.config.model_draft))
        if not Tokenizer(file.metadata).vocabulary.matches(self.tokenizer.vocabulary):
            raise InputError(f"{file.path} has another vocabulary. Draft with a model of the same family.")
        return file


def _stamp(path: Path) -> tuple[int, ...] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None
