"""Everything between a model's name and its replies, put together once."""

import os

from ringlet.device import pick_device
from ringlet.engine import Engine
from ringlet.hub import locate_model
from ringlet.llm.driver import Driver
from ringlet.llm.options import Options, Settings, recommended_options, settle
from ringlet.settings import SettingArguments, read_settings
from ringlet.text import ChatFormat, Tokenizer
from ringlet.weights import WeightFile


class Pipeline:
    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str,
        context: int | None,
        gpu_layers: int | None = None,
        device_settings: SettingArguments | None = None,
    ) -> None:
        # Quick refusals come first: nobody should wait for a download to learn that the GPU is unusable.
        self.device = pick_device(device, read_settings(device_settings))
        file = WeightFile(locate_model(model))
        self.path = file.path
        self.tokenizer = Tokenizer(file.metadata)
        self.chat_format = ChatFormat(file.metadata, self.tokenizer)
        self._recommended = recommended_options(file.metadata)
        vocabulary = self.tokenizer.vocabulary
        engine = Engine(
            file, self.device, context=context, gpu_layers=gpu_layers, drawable=vocabulary.drawable()
        )
        self.context, self.hardware = engine.context, engine.hardware
        self.driver = Driver(engine, vocabulary)

    def settings(self, options: Options) -> Settings:
        return settle(self._recommended, options)
