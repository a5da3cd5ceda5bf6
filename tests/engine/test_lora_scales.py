"""Each request has its own scales of the adapters, whatever shares its batch, its cache or its drafts."""

from functools import partial

import numpy as np
import pytest

from ringlet.backends.reference.backend import REFERENCE
from ringlet.engine import SamplingParams
from ringlet.engine.spec_decode.proposer import DraftPlanner, Method
from ringlet.graph.ops.state import PAGE
from ringlet.weights import Adapter, WeightFile
from tests.engine.test_drafts import Foresight
from tests.support.adapters import Lora
from tests.support.engines import backend_for, new_engine, new_plan
from tests.support.kernels import EXHAUSTIVE
from tests.support.model_files import PROMPT, Converted
from tests.support.webgpu import open_webgpu

LORAS = Lora(table=True), Lora(rank=20)
LOADED = 1.0, 0.5
CHOICES = [(0.0, 0.0), (0.0, -0.5), LOADED]


@pytest.fixture(scope="module", params=["llama", "qwen35"])
def path(request, tmp_path_factory):
    return Converted(request.param).write(tmp_path_factory.mktemp("scales"))


def adapted(path, scales):
    return WeightFile(path, [Adapter(lora.write(path), x) for lora, x in zip(LORAS, scales, strict=True)])


def start(path, scales=LOADED, backend=REFERENCE, **options):
    options = {"context": 512, "max_num_seqs": 4, "spec_type": "none"} | options
    return new_engine(adapted(path, scales), backend, **options)


def submit(engine, scales=(), length=70, max_tokens=4):
    options = {"max_tokens": max_tokens, "logprobs": True, "boundaries": [length - 1], "lora_scales": scales}
    return engine.submit(PROMPT[:length], SamplingParams(temperature=0), **options)


def logprobs(engine, request):
    engine.run_until_done(request)
    return np.array([[value for _, value in each.top_logprobs] for each in request.logprobs])


def alone(path, scales, **options):
    """Return the logprobs of an engine whose adapters were loaded with these scales."""
    engine = start(path, scales)
    return logprobs(engine, submit(engine, **options))


@pytest.mark.parametrize("device", ["reference", "auto", pytest.param("webgpu", marks=EXHAUSTIVE)])
def test_requests_with_unequal_scales_share_a_batch(path, device):
    backends = {"reference": lambda: REFERENCE, "auto": backend_for, "webgpu": open_webgpu}
    engine = start(path, backend=backends[device]())
    requests = [submit(engine, CHOICES[0])]
    engine.step()  # The first request then decodes beside the prefills of the others.
    requests += submit(engine, CHOICES[1]), submit(engine)
    engine.step()
    assert engine.occupancy().requests_running == 3
    expected = [alone(path, scales) for scales in CHOICES]
    for request, wanted in zip(requests, expected, strict=True):
        np.testing.assert_allclose(logprobs(engine, request), wanted, atol=0.02)
    assert all(abs(expected[i] - expected[i - 1]).max() > 0.1 for i in range(3))


def test_only_equal_scales_share_a_cached_prompt_in_memory_and_on_disk(path, tmp_path):
    def cached_tokens(engine, scales):
        engine.run_until_done(request := submit(engine, scales, max_tokens=1))
        return request.num_cached_tokens

    engine = start(path, cache_dir=str(tmp_path))
    assert [cached_tokens(engine, scales) for scales in (CHOICES[0], (), CHOICES[0], LOADED)] == [
        0,
        0,
        69,
        69,
    ]
    engine.close()
    if path.stem.startswith("llama"):  # A recurrent state is stored only after a longer prompt.
        engine = start(path, cache_dir=str(tmp_path))
        assert [cached_tokens(engine, scales) for scales in CHOICES] == [PAGE, 0, PAGE]


def test_drafts_are_verified_with_their_requests_scales(path):
    plain, engine = start(path, CHOICES[1]), start(path, spec_type="lookup")
    expected = logprobs(plain, reply := submit(plain, max_tokens=6))
    foresight = Method(partial(Foresight, [reply.token_ids]))
    engine._speculation.planner = DraftPlanner(foresight, [1.0] * 17, 4)
    engine.run_until_done(submit(engine, max_tokens=1))
    request = submit(engine, CHOICES[1], max_tokens=6)
    np.testing.assert_allclose(logprobs(engine, request), expected, atol=1e-3)
    assert request.accepted


def test_a_scale_costs_no_launch(path):
    names = [op.describe(2) for op in new_plan(adapted(path, LOADED), REFERENCE).ops]
    assert "multiply -> float operand" in names and "multiply" not in names
