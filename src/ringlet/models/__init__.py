"""One file for each architecture, written with the functions of `graph.trace`. Private."""

from collections.abc import Callable

from ringlet.errors import ModelError
from ringlet.models.bert import Bert, NomicBert
from ringlet.models.deepseek2 import DeepSeek2
from ringlet.models.gemma3 import Gemma3
from ringlet.models.gemma4 import Gemma4, Gemma4Moe
from ringlet.models.gemma_embedding import GemmaEmbedding
from ringlet.models.glm4moe import Glm4Moe
from ringlet.models.gpt_oss import GptOss
from ringlet.models.granite import Granite, GraniteMoe
from ringlet.models.granite_hybrid import granite_hybrid
from ringlet.models.layers.decoder import Decoder
from ringlet.models.layers.pooling import Pooling, Task
from ringlet.models.lfm2 import Lfm2, Lfm2Moe
from ringlet.models.llama import Llama
from ringlet.models.mistral3 import Mistral3
from ringlet.models.modern_bert import ModernBert
from ringlet.models.moe import Mixtral, Qwen3Moe, Qwen35Moe
from ringlet.models.muse_glimmer import MuseGlimmer
from ringlet.models.nemotron_h import NemotronH, NemotronHMoe
from ringlet.models.phi3 import Phi3
from ringlet.models.qwen import Qwen2, Qwen3
from ringlet.models.qwen3next import Qwen3Next
from ringlet.models.qwen4exp import Qwen4Exp
from ringlet.models.qwen35 import Qwen35
from ringlet.models.qwen_vl import Qwen2VL, Qwen3VL, Qwen3VLMoe
from ringlet.models.smollm3 import SmolLM3
from ringlet.weights import WeightFile

__all__ = ["Decoder", "Pooling", "Task", "open_model"]

Opener = Callable[[WeightFile, int | None], Decoder]


def _by_experts(dense: Opener, mixture: Opener) -> Opener:
    """Join two models to which GGUF gives one name."""

    def open_either(file: WeightFile, context: int | None) -> Decoder:
        has_experts = file.metadata.integer(f"{file.architecture}.expert_count", 0)
        return (mixture if has_experts else dense)(file, context)

    return open_either


ARCHITECTURES: dict[str, Opener] = {
    "bert": Bert,
    "deepseek2": DeepSeek2,
    "gemma-embedding": GemmaEmbedding,
    "gemma3": Gemma3,
    "gemma4": _by_experts(Gemma4, Gemma4Moe),
    "glm4moe": Glm4Moe,
    "gpt-oss": GptOss,
    "granite": Granite,
    "granitehybrid": granite_hybrid,
    "granitemoe": GraniteMoe,
    "lfm2": Lfm2,
    "lfm2moe": Lfm2Moe,
    "llama": _by_experts(Llama, Mixtral),
    "mistral3": Mistral3,
    "modern-bert": ModernBert,
    "muse-glimmer": MuseGlimmer,
    "nemotron_h": NemotronH,
    "nemotron_h_moe": NemotronHMoe,
    "nomic-bert": NomicBert,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen2vl": Qwen2VL,
    "qwen3": Qwen3,
    "qwen3moe": Qwen3Moe,
    "qwen3next": Qwen3Next,
    "qwen3vl": Qwen3VL,
    "qwen3vlmoe": Qwen3VLMoe,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35Moe,
    "qwen4exp": Qwen4Exp,
    "smollm3": SmolLM3,
}


def open_model(file: WeightFile, context: int | None = None) -> Decoder:
    if file.architecture not in ARCHITECTURES:
        raise ModelError(
            f"{file.path} has the architecture {file.architecture!r}, which Ringlet cannot run; "
            f"choose one of {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[file.architecture](file, context)
