"""Reads a LoRA adapter as the PEFT library saves it: adapter_config.json beside the factors."""

import re
from pathlib import Path

from torch import Tensor

from ringlet.convert.files import ADAPTER_CONFIG, ADAPTER_FILES, read_json
from ringlet.convert.lazy_tensors import LazyTensor, language_model_name
from ringlet.convert.weight_reader import WeightReader
from ringlet.errors import ModelError
from ringlet.gguf import Metadata

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:embedding_)?(?P<factor>[AB])(?:\.weight)?")
_VISION = re.compile(r"\b(visual|vision_tower|multi_modal_projector)\.")
# Each of these options makes an adapter more than `B @ A` on the unchanged model.
_VARIANTS = "use_dora", "alora_invocation_tokens", "layer_replication", "target_parameters", "use_qalora"
_CHANGES_THE_BASE = "pissa", "olora", "corda", "loftq", "lora_ga"
_MERGE = "merge it into its model with PEFT's merge_and_unload(), and run the result"


class PeftFolder:
    def __init__(self, path: Path) -> None:
        """`path` is the folder, or one of the files in it."""
        self.path, folder = path, path if path.is_dir() else path.parent
        config = {key: x for key, x in read_json(folder / ADAPTER_CONFIG).items() if x is not None}
        self._config = Metadata(config, source=str(folder / ADAPTER_CONFIG))
        self._check_is_plain()
        if path.is_dir() or path.name == ADAPTER_CONFIG:
            path = folder / next((x for x in ADAPTER_FILES if (folder / x).exists()), ADAPTER_FILES[0])

        self.modules: dict[str, dict[str, LazyTensor]] = {}  # by the names that `Checkpoint` gives them
        self._alphas: dict[str, float] = {}
        for name, tensor in WeightReader().tensors(path).items():
            # PEFT saves the frozen embedding and head too, if they are targets. Text never passes a tower.
            if name.endswith(".base_layer.weight") or _VISION.search(name):
                continue
            if not (found := _FACTOR.fullmatch(name.removeprefix("base_model.model."))):
                raise self.refusal(f"has the tensor {name!r}, which is no factor of a LoRA", _MERGE)
            module = language_model_name(found["module"])
            self.modules.setdefault(module, {})[found["factor"]] = tensor
            self._alphas[module] = self._alpha(found["module"])
        for module, pair in self.modules.items():
            shapes = [pair[factor].shape if factor in pair else () for factor in "AB"]
            if list(map(len, shapes)) != [2, 2] or not 0 < shapes[0][0] == shapes[1][1]:
                raise self.refusal(f"has no two factors of one rank for {module}", "save it again")
        if not self.modules:
            raise self.refusal("has no tensors for a language model", "save it again")

    def factors(self, module: str) -> tuple[Tensor, Tensor]:
        """Return A `[rank, inputs]`, with the adapter's own scaling in it, and B `[outputs, rank]`."""
        a, b = (self.modules[module][factor].read().float() for factor in "AB")
        return a * (
            self._alphas[module] / len(a) ** (0.5 if self._config.flag("use_rslora", False) else 1)
        ), b

    def refusal(
        self, cause: str, remedy: str = "use an adapter that was trained on this model"
    ) -> ModelError:
        return ModelError(f"The adapter {self.path} {cause}; {remedy}.")

    def _check_is_plain(self) -> None:
        if (kind := self._config.text("peft_type")) != "LORA":
            raise self.refusal(f"is of the kind {kind!r}, not a LoRA", _MERGE)
        for option in _VARIANTS:
            if self._config.get(option):
                raise self.refusal(f"has {option}, which is more than a plain LoRA", _MERGE)
        if (start := str(self._config.get("init_lora_weights"))).lower().startswith(_CHANGES_THE_BASE):
            raise self.refusal(f"was started by {start!r}, which also changes the model's weights", _MERGE)

    def _alpha(self, module: str) -> float:
        try:
            patterns = Metadata(dict(self._config.get("alpha_pattern", {})), source=str(self.path))
            own = next((key for key in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        except (TypeError, ValueError, re.error):
            raise self.refusal("has a faulty alpha_pattern", "give patterns with their numbers") from None
        return self._config.number("lora_alpha", 8.0) if own is None else patterns.number(own)
