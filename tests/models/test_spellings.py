"""llama.cpp's converter stacks some projections under one name, and may append a block for drafts."""

import torch

from ringlet.device import CPU
from ringlet.engine import Engine
from ringlet.gguf import PendingTensor, write_gguf
from ringlet.weights import WeightFile
from tests.support.model_files import PROMPT, Converted

STACKS = {
    "blk.0.attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "blk.0.ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    "blk.3.attn_qkv": ["attn_q", "attn_k", "attn_v"],
}


def test_stacked_projections_and_a_draft_block_change_nothing(tmp_path):
    apart = WeightFile(Converted("qwen35").write(tmp_path))
    tensors = {name: apart.packed(name).dequantize().view(shape) for name, shape in apart.shapes.items()}
    for name, parts in STACKS.items():
        tensors[f"{name}.weight"] = torch.cat([tensors.pop(f"{name[:6]}{part}.weight") for part in parts])
    tensors["blk.4.nextn.enorm.weight"] = torch.ones(128)
    metadata = {**apart.metadata, "qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
    pending = [PendingTensor(name, tuple(x.shape), 0, x.nbytes, [x.numpy()]) for name, x in tensors.items()]
    write_gguf(tmp_path / "stacked.gguf", metadata, pending)

    files = apart, WeightFile(tmp_path / "stacked.gguf")
    torch.testing.assert_close(*(Engine(file, CPU, context=128).logits(PROMPT) for file in files))
