"""Everything between a model's name and its replies, put together once."""

import os
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from ringlet.device import pick_device
from ringlet.engine import Engine
from ringlet.engine.drafts.choice import kind_of_drafts
from ringlet.errors import DeviceError, InputError
from ringlet.hub import locate_model
from ringlet.llm.driver import Driver
from ringlet.llm.options import GenerationParams as Settings
from ringlet.llm.options import Options, recommended_options
from ringlet.llm.options import resolve_options as settle
from ringlet.progress import note
from ringlet.settings import SettingArguments, read_settings
from ringlet.text import ChatFormat, Tokenizer
from ringlet.text import PromptBuilder as Prompter
from ringlet.weights import AdapterScales, WeightFile, open_adapters

if TYPE_CHECKING:
    from ringlet.llm.split.leader import Leader


class Pipeline:
    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str,
        context: int | None,
        gpu_layers: int | None = None,
        lora: AdapterScales | None = None,
        device_settings: SettingArguments | None = None,
        template: str | None = None,
        sequences: int | None = None,
        step_tokens: int | None = None,
        cache_bytes: int | None = None,
        spill_pages: bool = False,
        ranks: "Leader | None" = None,
    ) -> None:
        # Quick refusals come first: nobody should wait for a download to learn that the GPU is unusable.
        if ranks:
            self.device = ranks.choose(os.fspath(model), device, lora, device_settings or {})
        else:
            self.device = pick_device(device, read_settings(device_settings))
        self._adapters = open_adapters(lora)
        file = WeightFile(locate_model(model), self._adapters)
        self.path = file.path
        self.tokenizer = Tokenizer(file.metadata)
        self.chat_format = ChatFormat(file.metadata, self.tokenizer, template)
        self.prompter = Prompter(self.chat_format, self.tokenizer)
        self._recommended = recommended_options(file.metadata)
        vocabulary = self.tokenizer.vocabulary
        self._make_engine = partial(
            Engine,
            gpu_layers=gpu_layers,
            drawable=vocabulary.drawable(),
            sequences=sequences,
            step_tokens=step_tokens,
            cache_bytes=cache_bytes,
            spill_pages=spill_pages,
            draft_file=self._open_drafter(),
            upstream=ranks,
        )
        engine = self._make_engine(file, self.device, context=context)
        self.context, self.hardware = engine.context, engine.hardware
        self._slots, self._gpu_layers = engine.occupancy().slots, engine.gpu_layers
        self.driver = Driver(engine, vocabulary)

    def reload(self) -> None:
        """After the driver was closed. The context stays, for clients have been told it."""
        make = partial(
            self._make_engine, WeightFile(self.path, self._adapters), self.device, context=self.context
        )
        with suppress(DeviceError):  # left to choose, a full context would get an eighth of the slots
            return self.driver.reopen(make(sequences=self._slots, gpu_layers=self._gpu_layers))
        self.driver.reopen(make())

    def _open_drafter(self) -> WeightFile | None:
        settings = self.device.settings
        if settings.spec_type == "lacking":
            note("Ringlet has no drafts from an EAGLE model, so --spec-type and -md have no effect.")
        if kind_of_drafts(settings, has_block=False) != "model":
            return None
        if not settings.model_draft:
            raise InputError("Drafts from a model need one. Name it with -md, or model_draft.")
        file = WeightFile(locate_model(settings.model_draft))
        if not Tokenizer(file.metadata).vocabulary.matches(self.tokenizer.vocabulary):
            raise InputError(f"{file.path} has another vocabulary. Draft with a model of the same family.")
        return file

    def settings(self, *layers: Options) -> Settings:
        return settle(self._recommended, *layers)
