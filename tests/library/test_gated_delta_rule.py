import math
from itertools import pairwise

import pytest
import torch
from torch.nn.functional import normalize

from ringlet import ops
from ringlet.backends.common.targets import TARGETS
from ringlet.backends.registry import standing_in
from ringlet.check.harness.inputs import delta_inputs, normal
from ringlet.check.harness.watch import withheld_launches
from tests.support.engines import imitating
from tests.support.library import TOLERANCES, error, every_dtype, exact, recurrence


def check(place, inputs, tolerance=3e-3, **options):
    moved = {name: x.to(place) if torch.is_tensor(x) else x for name, x in options.items()}
    out, state = ops.gated_delta_rule(*(x.to(place) for x in inputs), output_final_state=True, **moved)
    wanted, wanted_state = recurrence(*inputs, **options)
    assert (out.dtype, state.dtype) == (inputs[2].dtype, torch.float32)
    assert error(out, wanted) < tolerance
    assert error(state, wanted_state) < tolerance


@every_dtype
def test_a_batch_with_grouped_heads(dtype, place):
    inputs, state = delta_inputs(2, 70, 2, 6, 16, 16, dtype), normal(2, 6, 16, 16, seed=9)
    check(place, inputs, max(TOLERANCES[dtype], 3e-3), initial_state=state, use_qk_l2norm_in_kernel=True)


@pytest.mark.parametrize("key_dim, value_dim", [(128, 128), (32, 256), (256, 16), (24, 5), (300, 4)])
def test_head_sizes(key_dim, value_dim, place):
    inputs, state = delta_inputs(1, 66, 1, 1, key_dim, value_dim), normal(1, 1, key_dim, value_dim, seed=9)
    check(place, inputs, initial_state=state, use_qk_l2norm_in_kernel=True)


@pytest.mark.parametrize("dim, served", [(128, True), (256, False)])
def test_turing_launches_only_what_fits_its_shared_memory(dim, served, kernel_backend):
    inputs = [x.to(kernel_backend.device.place) for x in delta_inputs(1, 2, 1, 1, dim, dim)]
    with standing_in(imitating(kernel_backend, TARGETS["sm_75"])), withheld_launches() as launches:
        ops.gated_delta_rule(*inputs)
    assert bool(launches) == served


def test_keys_as_given_and_a_scale(place):
    q, k, *rest = delta_inputs(1, 65, 1, 2, 16, 32)
    inputs = q, 0.7 * normalize(k, dim=-1), *rest
    check(place, inputs, scale=0.9)
    assert ops.gated_delta_rule(*(x.to(place) for x in inputs))[1] is None


def test_strided_inputs(place):
    q, k, v, g, beta = (x.to(place) for x in delta_inputs(2, 9, 2, 2, 16, 16))
    q, _, v = torch.cat([q, k, v], 2).chunk(3, 2)
    k, g, state = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, g, normal(2, 2, 16, 16)))
    check(place, (q, k, v, g, beta), initial_state=state, use_qk_l2norm_in_kernel=True)


@pytest.mark.parametrize("lengths", [[130], [0, 63, 1, 0, 64, 65, 0], [1, 2, 3] * 7], ids=len)
def test_sequences_end_to_end(lengths, place):
    bounds, state = torch.tensor([0, *lengths]).cumsum(0), normal(len(lengths), 1, 16, 16, seed=9)
    inputs = delta_inputs(1, sum(lengths) + 3, 1, 1, 16, 16)  # the last tokens are in no sequence
    check(place, inputs, initial_state=state, cu_seqlens=bounds, use_qk_l2norm_in_kernel=True)


def test_steep_decay_gives_no_nan(place):
    q, k, v, g, beta = delta_inputs(1, 70, 1, 2, 16, 16)
    g[..., 0], g[0, 40, 1] = -30, -100
    check(place, (q, k, v, g, beta), use_qk_l2norm_in_kernel=True)


def test_a_slow_decay_over_thousands_of_tokens_is_not_rounded_away(place):
    """Nothing is written, so the state only shrinks: by less in a token than 16 bits can show."""
    q, k, v, g, beta = delta_inputs(1, 2048, 1, 1, 16, 16)
    inputs, state = (q, k, v, torch.full_like(g, -1e-5), 0 * beta), normal(1, 1, 16, 16, seed=9)
    _, after = ops.gated_delta_rule(
        *(x.to(place) for x in inputs), initial_state=state.to(place), output_final_state=True
    )
    assert error(after, exact(state) * math.exp(-2048e-5)) < 1e-4


@pytest.mark.parametrize("size", [1e-9, 1e7])
def test_values_outside_the_range_of_fp16(size, place):
    q, k, v, g, beta = delta_inputs(1, 130, 1, 1, 16, 16)
    v[:, 64:] *= 30
    state = size * normal(1, 1, 16, 16, seed=9)
    check(place, (q, k, size * v, g, beta), initial_state=state, use_qk_l2norm_in_kernel=True)


def test_a_huge_sequence_costs_its_neighbour_nothing(place):
    q, k, v, g, beta = delta_inputs(2, 5, 1, 1, 16, 16)
    v[0] *= 1e20
    inputs = q, k, v, g, beta
    out, _ = ops.gated_delta_rule(*(x.to(place) for x in inputs), use_qk_l2norm_in_kernel=True)
    assert error(out[1], recurrence(*inputs, use_qk_l2norm_in_kernel=True)[0][1]) < 3e-3


def test_no_tokens_hand_the_state_on(place):
    state = normal(2, 1, 16, 16).to(place)
    inputs = (x.to(place) for x in delta_inputs(2, 0, 1, 1, 16, 16))
    out, after = ops.gated_delta_rule(*inputs, initial_state=state, output_final_state=True)
    assert out.shape == (2, 0, 1, 16) and torch.equal(after, state)


def test_inside_qwen35(place, monkeypatch):
    """A prompt in two parts, so that the second starts from our state, and then a token by their code."""
    from transformers.models.qwen3_5 import modeling_qwen3_5

    from tests.support.checkpoints import tiny_model

    model = tiny_model("qwen35", layer_types=["linear_attention", "full_attention"], num_hidden_layers=2)
    tokens, calls = torch.randint(256, (1, 76), generator=torch.Generator().manual_seed(0)), []

    @torch.no_grad()
    def logits(place):
        cache, parts = None, []
        for start, stop in pairwise([0, 70, 75, 76]):
            step = model.to(place)(tokens[:, start:stop].to(place), past_key_values=cache, use_cache=True)
            cache = step.past_key_values
            parts.append(exact(step.logits))
        return torch.cat(parts, 1)

    def ours(q, k, v, g, beta, use_cache=None, **options):
        calls.append(q.shape[1])
        return ops.gated_delta_rule(q, k, v, g, beta, **options)

    wanted = logits("cpu")
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", ours)
    assert error(logits(place), wanted) < 3e-3
    assert calls == [70, 5]
