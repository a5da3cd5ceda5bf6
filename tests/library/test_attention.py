import pytest
import torch

import ringlet
from ringlet import InputError, ops
from ringlet.backends.reference.backend import REFERENCE
from ringlet.backends.registry import standing_in
from ringlet.check.harness.inputs import normal
from tests.support.library import error, exact, needs_gpu

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def make(place, *, batch=1, heads=2, kv_heads=1, queries=5, keys=70, dim=64, dtype=torch.float16):
    """As models hold them: `[batch, tokens, heads, dim]`, transposed."""
    shapes = (queries, heads), (keys, kv_heads), (keys, kv_heads)
    return [normal(batch, *s, dim, seed=i).to(place, dtype).transpose(1, 2) for i, s in enumerate(shapes)]


def expected(
    q, k, v, causal=False, mask=None, scale=None, alibi_slopes=None, softcap=None, window=None, sinks=None
):
    q, k, v = (exact(x if isinstance(x, torch.Tensor) else x.dequantize()) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    back = torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - torch.arange(k.shape[2])
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if alibi_slopes is not None:
        scores -= exact(alibi_slopes)[..., None, None] * back.abs()
    weights = scores.exp() * (back >= 0 if causal else 1) * (back.abs() < (window or 10**9))
    if mask is not None:
        weights *= exact(mask) if mask.dtype == torch.bool else exact(mask).exp()
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else exact(sinks).exp()[:, None, None])
    return (weights / total).nan_to_num() @ v


def assert_agrees(q, k, v, **options):
    options = {name: x.to(q.device) if isinstance(x, torch.Tensor) else x for name, x in options.items()}
    out = ops.attention(q, k, v, **options)
    assert out.dtype == q.dtype
    assert error(out, expected(q, k, v, **options)) < (2e-2 if q.dtype == torch.bfloat16 else 3e-3)


OPTIONS = {
    "none": {},
    "causal": {"causal": True},
    "negative scale": {"scale": -0.3},
    "boolean mask": {"mask": normal(2, 1, 1, 150) > 0},
    "float mask": {"mask": normal(2, 1, 150).masked_fill(normal(2, 1, 150, seed=1) > 0.5, -torch.inf)},
    "window": {"window": 3},
    "all": {
        "causal": True,
        "window": 70,
        "softcap": 2.0,
        "alibi_slopes": normal(2, 2).abs() / 9,
        "sinks": normal(2),
    },
}


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("name", OPTIONS)
def test_options(name, queries, place):
    assert_agrees(*make(place, batch=2, queries=queries, keys=150), **OPTIONS[name])


@pytest.mark.parametrize(("queries", "keys"), [(130, 130), (140, 3), (1, 1), (1, 300), (64, 128)])
def test_causal_aligns_to_the_last_key(queries, keys, place):
    assert_agrees(*make(place, heads=1, queries=queries, keys=keys), causal=True)


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("dim", [64, 80, 96, 112, 128, 256])
def test_head_sizes_and_groups(dim, queries, place):
    assert_agrees(*make(place, heads=4, kv_heads=2, queries=queries, keys=9, dim=dim))


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_types(dtype, queries, place):
    assert_agrees(*make(place, queries=queries, dim=256, dtype=dtype), causal=True)


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize(
    ("k_type", "v_type", "dim"), [("q8_0", "q4_0", 96), ("q4_0", None, 64), (None, "q8_0", 256)]
)
def test_quantized_keys_and_values(k_type, v_type, dim, queries, place):
    q, k, v = make(place, batch=2, kv_heads=2, queries=queries, dim=dim)
    assert_agrees(q, *(ringlet.quantize(x, name) if name else x for x, name in ((k, k_type), (v, v_type))))


@pytest.mark.parametrize("queries", [1, 3])
def test_a_query_that_sees_nothing_gives_zeros(queries, place):
    """The first sequence sees no key. The second sees only its last, so its other slices are empty."""
    q, k, v = make(place, batch=2, queries=queries, keys=130)
    mask = torch.zeros(2, 1, 1, 130, dtype=torch.bool, device=place)
    mask[1, ..., -1] = True
    out = ops.attention(q, k, v, mask=mask)
    assert not out[0].any()
    assert torch.equal(out[1], v[1, :, -1:].expand_as(out[1]))


def test_odd_strides_and_empty_tensors(place):
    q, k, v = make(place, dim=72)
    assert_agrees(q[..., 3:67], k[..., 3:67], v[..., 3:67])
    assert ops.attention(q[:, :, :0], k, v).shape == (1, 2, 0, 72)
    assert torch.equal(ops.attention(q, k[:, :, :0], v[:, :, :0]), torch.zeros_like(q))


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("q", normal(2, 5, 64)),
        ("k", normal(1, 1, 70, 32).half()),
        ("k", normal(1, 1, 70, 64)),
        ("k", ringlet.quantize(normal(1, 1, 70, 64), "q2_0")),
        ("v", normal(1, 1, 69, 64).half()),
        ("mask", normal(5, 71)),
        ("alibi_slopes", normal(3)),
        ("sinks", normal(1)),
        ("softcap", 0),
        ("window", 0),
    ],
)
def test_errors_name_the_argument(name, wrong):
    with pytest.raises(InputError, match=f"`{name}`"):
        ops.attention(**dict(zip("qkv", make("cpu"), strict=True)) | {name: wrong})


def test_packed_keys_and_a_mask_are_traced():
    q, k, v = make("cpu", dtype=torch.float32)
    packed, mask = ringlet.quantize(k, "q8_0"), normal(5, 70) > 0
    compiled = torch.compile(
        lambda q, v: ops.attention(q, packed, v, mask=mask), fullgraph=True, backend="aot_eager"
    )
    assert torch.equal(compiled(q, v), ops.attention(q, packed, v, mask=mask))


@needs_gpu
@pytest.mark.parametrize(("queries", "dim"), [(1, 256), (700, 256), (700, 128)])
@pytest.mark.parametrize("packing", [None, "q8_0", "q4_0"])
def test_long_contexts_in_a_cuda_graph(queries, dim, packing):
    q, *kv = make("cuda", heads=6, kv_heads=2, queries=queries, keys=5000, dim=dim)
    k, v = (ringlet.quantize(x, packing) if packing else x for x in kv)
    ops.attention(q, k, v, causal=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ops.attention(q, k, v, causal=True)
    for _ in range(3):
        graph.replay()
    assert error(out, expected(q, k, v, causal=True)) < 3e-3


def assert_hidden_rows_do_not_matter(place, queries, additive):
    q, k, v = make(place, queries=queries)
    mask = (torch.arange(70) % 3 > 0).repeat(2, queries, 1)
    mask[1, 0, 3] = True
    mask = (mask.float().log() if additive else mask).to(place)
    clean = ops.attention(q, k, v, mask=mask)
    k[:, :, 6::6], v[:, :, ::3, 5], v[:, :, 66] = torch.nan, torch.nan, torch.inf
    out = ops.attention(q, k, v, mask=mask)
    assert out[0, 1, 0, 5].isnan()  # This is the one query that sees such a row.
    out[0, 1, 0] = clean[0, 1, 0]
    assert torch.equal(out, clean)


@pytest.mark.parametrize(("queries", "additive"), [(1, False), (20, False), (20, True)])
def test_masked_rows_may_hold_nan(place, queries, additive):
    assert_hidden_rows_do_not_matter(place, queries, additive)


@pytest.mark.parametrize("additive", [False, True])
def test_masked_rows_may_hold_nan_in_the_reference(additive):
    with standing_in(REFERENCE):
        assert_hidden_rows_do_not_matter("cpu", 5, additive)
