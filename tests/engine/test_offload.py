"""A model split between the CPU and the GPU, or the interpreter in its place, against the reference."""

import gc

import pytest
import torch

from benchmarks import synth_gguf
from ringlet.backends.base import SamplingMetadata, ScheduledSeq, pending_token
from ringlet.backends.reference.backend import REFERENCE
from ringlet.engine import SamplingParams
from ringlet.engine.planning.budget import RESERVE
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.weights import WeightFile
from tests.support.engines import logits_of, new_engine, new_placement, read_logits
from tests.support.model_files import PROMPT, mean_kl, reference_logits, write_synthetic
from tests.support.mutations import assert_mutants_fail

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# These are the smallest models that have a layer of each kind on the GPU, for the interpreter's sake.
SHAPES = {
    "llama": (synth_gguf.Shape("llama", 2, 64, 64, 1, 1, 64, 260), 1),
    "qwen35": (synth_gguf.Shape("qwen35", 5, 64, 64, 1, 1, 64, 260, 2, 4, 16), 2),
}
KL_LIMITS = {"llama": 3e-4, "qwen35": 1.5e-3}
PROMPTS = [PROMPT[:3], PROMPT[7:9], PROMPT[20:21]]  # three decodes leave a row of padding


@pytest.fixture(scope="module", params=SHAPES)
def split(request, tmp_path_factory):
    (shape, gpu_layers), path = SHAPES[request.param], tmp_path_factory.mktemp("offload") / "model.gguf"
    return WeightFile(write_synthetic(path, shape, "Q8_0", 64)), gpu_layers, KL_LIMITS[request.param]


def greedy(engine, prompts, count):
    requests = [engine.submit(prompt, SamplingParams(temperature=0), max_tokens=count) for prompt in prompts]
    engine.step()
    assert all(request.tokens for request in requests)  # no token is held back for a step
    while engine.busy:
        engine.step()
    return [request.tokens for request in requests]


def test_logits_and_greedy_text_in_a_batch(split, model_backend):
    file, gpu_layers, limit = split
    ours, reference = (
        new_engine(file, model_backend, context=192, gpu_layers=gpu_layers),
        new_engine(file, REFERENCE),
    )
    assert ours.hardware == f"CPU + {model_backend.info.name}"
    ids = PROMPT[:4]
    expected = logits_of(reference, ids)
    assert mean_kl(expected, logits_of(ours, ids)) < limit
    assert_mutants_fail(file.path, expected, lambda mutant: reference_logits(mutant, ids), limit)
    assert greedy(ours, PROMPTS, 2) == greedy(reference, PROMPTS, 2)


@pytest.mark.parametrize("split", ["llama"], indirect=True)
def test_tokens_that_the_host_has_not_read_reach_the_first_stage(split, model_backend):
    file, gpu_layers, limit = split
    placement = new_placement(file, model_backend, context=128, max_num_seqs=2, gpu_layers=gpu_layers)
    runner = ModelRunner(placement.plan, placement.budget())

    def decode(tokens, past):
        return runner.forward([ScheduledSeq([token], past, [i], i, i) for i, token in enumerate(tokens)], [])

    samples = [SamplingMetadata(0), SamplingMetadata(1)]
    read = runner.sample(runner.head_for(decode([5, 6], 0), samples), samples)
    logits = read_logits(runner, decode([pending_token(0), pending_token(1)], 1), [0, 1])
    expected = [logits_of(new_engine(file, REFERENCE), ids)[1] for ids in zip([5, 6], read(), strict=True)]
    assert mean_kl(torch.stack(expected), logits) < limit


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_memory_cap_splits_the_model(tmp_path, kernel_backend):
    """The weights take 39 MB."""
    shape = synth_gguf.Shape("llama", 8, 256, 5120, 4, 2, 64, 8192)
    synth_gguf.write(path := tmp_path / "model.gguf", shape, "Q8_0", 0, 0)
    gc.collect()
    torch.cuda.empty_cache()
    cap = torch.cuda.memory_allocated() + RESERVE + (33 << 20)
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        ours, reference = (
            new_engine(WeightFile(path), device, context=512) for device in (kernel_backend, REFERENCE)
        )
        assert 0 < ours.gpu_layers < shape.layers
        assert mean_kl(logits_of(reference, PROMPT), logits_of(ours, PROMPT)) < 6e-4
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
