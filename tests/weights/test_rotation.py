import numpy as np
import pytest
import torch

from ringlet.errors import ModelError
from ringlet.gguf import Metadata
from ringlet.weights import Rotation, hadamard
from ringlet.weights.rotation import read_rotations

SIGNS = np.random.default_rng(0).choice([-1, 1], 16 + 48).astype(np.int8)
X = torch.randn(2, 3, 48, generator=torch.Generator().manual_seed(0))

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
QKV, ALPHA, SSM_OUT = (f"blk.0.{kind}.weight" for kind in ("attn_qkv", "ssm_alpha", "ssm_out"))
SHAPES = {EMBEDDING: (9, 16), OUTPUT: (9, 16), QKV: (80, 16), ALPHA: (6, 16), SSM_OUT: (16, 48)}
KEYS = {
    "version": 1,
    "block_size": 8,
    "transform": "normalized-sylvester-walsh-hadamard",
    "axis": "input-last-dimension",
    "sign_mode": "explicit",
    "sign_widths": np.array([48, 16]),
    "sign_values": SIGNS.astype(np.int32),
    "weight_names": [QKV, SSM_OUT],
    "inverse_weight_names": [EMBEDDING],
    "gdn_v_grouped": True,
}
TIED = {"version": 2, "tied_output": True, "without": OUTPUT}


def read(architecture="qwen35", heads=(2, 6), without=None, **changes):
    """A change to None removes the key."""
    values = {f"prism.hadamard.{key}": value for key, value in (KEYS | changes).items() if value is not None}
    values["general.architecture"] = architecture
    values["qwen35.ssm.group_count"], values["qwen35.ssm.time_step_rank"] = heads
    return read_rotations(Metadata(values), {name: SHAPES[name] for name in SHAPES if name != without})


def dense_hadamard(block, width):
    signs = torch.tensor([[(-1.0) ** (r & c).bit_count() for c in range(block)] for r in range(block)])
    return torch.block_diag(*[signs / block**0.5] * (width // block))


@pytest.mark.parametrize("block", [1, 2, 16])
def test_hadamard_is_sylvesters_matrix(block):
    torch.testing.assert_close(hadamard(X, block), X @ dense_hadamard(block, 48))


def test_forward_permutes_then_signs_then_mixes():
    tiled_places = [(r * 2 + k) * 8 + i for k in range(2) for r in range(3) for i in range(8)]
    expected = (X[..., tiled_places] * torch.from_numpy(SIGNS[:48])) @ dense_hadamard(16, 48)
    torch.testing.assert_close(Rotation(16, SIGNS[:48].tobytes(), (2, 6)).forward(X), expected)


def test_inverse_undoes_forward():
    rotation = Rotation(16, SIGNS[:48].tobytes())
    torch.testing.assert_close(rotation.inverse(rotation.forward(X)), X)


def test_half_precision_sums_do_not_overflow():
    result = Rotation(64).forward(torch.full((64,), 4000, dtype=torch.float16))
    assert (result.dtype, result.tolist()) == (torch.float16, [32000] + [0] * 63)


def test_each_listed_tensor_gets_the_signs_of_its_width():
    narrow = Rotation(8, SIGNS[48:].tobytes())
    assert read() == {EMBEDDING: narrow, QKV: narrow, SSM_OUT: Rotation(8, SIGNS[:48].tobytes(), (2, 6))}
    assert len(set(read().values())) == 2


def test_variants():
    assert read(sign_mode="identity", sign_widths=None, sign_values=None)[QKV] == Rotation(8, None, None)
    assert read(gdn_v_grouped=None)[SSM_OUT].regroup is None
    assert read(heads=(6, 6))[SSM_OUT].regroup is None
    assert EMBEDDING not in read(inverse_weight_names=None)
    assert read(**TIED)[OUTPUT] == read(**TIED)[EMBEDDING]
    assert read(**dict.fromkeys(KEYS)) == {}


REQUIRED = [key for key in KEYS if key not in ("inverse_weight_names", "gdn_v_grouped")]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        *(({key: None}, f"lacks prism.hadamard.{key}") for key in REQUIRED),
        ({"version": 3}, "version 3 is unknown"),
        ({"transform": "fourier"}, "transform 'fourier'"),
        ({"axis": "output"}, "axis 'output'"),
        ({"sign_mode": "seeded"}, "sign_mode 'seeded'"),
        ({"block_size": 0}, "not a power of two"),
        ({"block_size": 12}, "not a power of two"),
        ({"block_size": 32, "sign_mode": "identity"}, "32 does not divide"),
        ({"sign_widths": np.array([], np.int32)}, "lists no widths"),
        ({"sign_widths": np.array([48, 16, 0])}, "distinct positive multiples"),
        ({"sign_widths": np.array([44, 20])}, "distinct positive multiples"),
        ({"sign_widths": np.array([32, 32])}, "distinct positive multiples"),
        ({"sign_widths": np.array([40, 24])}, "lacks the width of blk.0.attn_qkv"),
        ({"sign_values": SIGNS[1:]}, "has 63 signs"),
        ({"sign_values": SIGNS.astype(np.int32) + 256}, "other than 1 and -1"),
        ({"architecture": "gemma3"}, "architecture 'gemma3'"),
        ({"weight_names": []}, "is empty"),
        ({"weight_names": [ALPHA]}, "cannot be folded"),
        ({"weight_names": [EMBEDDING]}, "cannot be folded"),
        ({"weight_names": ["blk.0.attn_qkv_gate.weight"]}, "cannot be folded"),
        ({"weight_names": [QKV, QKV]}, "repeats"),
        ({"without": QKV}, "not in the file"),
        ({"without": EMBEDDING}, "not in the file"),
        ({"inverse_weight_names": [OUTPUT]}, "may list only"),
        ({"inverse_weight_names": [EMBEDDING] * 2}, "may list only"),
        (TIED | {"tied_output": None}, "exactly when"),
        (TIED | {"version": 1}, "exactly when"),
        (TIED | {"version": None}, "lacks prism.hadamard.version"),
        (TIED | {"without": None}, "yet the file has output"),
        (TIED | {"inverse_weight_names": None}, "inverse_weight_names lacks"),
        ({"without": OUTPUT}, "tied_output is not set"),
        ({"heads": (4, 6)}, "cannot group"),
        ({"heads": (5, 10)}, "cannot group"),
        ({"heads": (0, 6)}, "cannot group"),
    ],
)
def test_refusals(changes, cause):
    with pytest.raises(ModelError, match=cause):
        read(**changes)
