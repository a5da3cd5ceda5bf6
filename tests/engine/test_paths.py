"""However a prompt is divided into steps, and whatever shares them, its logits stay close enough."""

import functools
import itertools

import pytest
import torch

from benchmarks import synth_gguf
from ringlet.backends.reference.backend import REFERENCE
from ringlet.check.harness.inputs import PAGES_EACH, SLOTS, chunk
from ringlet.engine.planning.budget import Budget
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.weights import WeightFile
from tests.support.engines import new_plan, read_logits
from tests.support.model_files import (
    DENSE_FILES,
    FAMILIES,
    FLOAT_TOLERANCE,
    MIXTURE_FILES,
    PACKED_MIXTURE,
    PROMPT,
    Converted,
    Synthetic,
    mean_kl,
    relative_error,
    write_synthetic,
)
from tests.support.mutations import assert_mutants_fail, mutants

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

FILES = [
    Converted("qwen35", "F16", rotate=64),
    Converted("llama3", "BF16"),
    Converted("llama-tied", "Q4_0", rotate=32),
    Synthetic("llama-tiny", "Q4_K_M"),
    Synthetic("qwen35-tiny", "Q4_K_M"),
    Synthetic("qwen35-tiny", "Q2_0", rotate=256),
    Synthetic("qwen35-tiny", "PQ2_0", rotate=256),
    PACKED_MIXTURE,
]
# Each limit is two to three times the worst mean KL divergence that the CPU kernels give.
KL_LIMITS = {
    "llama-tied-Q4_0-rotated": 3e-4,
    "llama-tiny-Q4_K_M": 1.5e-4,
    "qwen35-tiny-Q4_K_M": 2.5e-4,
    "qwen35-tiny-Q2_0-rotated": 1.2e-3,
    "qwen35-tiny-PQ2_0-rotated": 1.4e-3,
    "qwen35moe-tiny-Q4_K_M": 5e-4,
}


def make_runner(path, device, ahead=()):
    plan = new_plan(WeightFile(path), device, ahead=ahead)
    runner = ModelRunner(plan, Budget(640, SLOTS * PAGES_EACH, SLOTS, 256))
    for workspace in runner.workspaces:
        for tensor in itertools.chain(*workspace.caches.values()):
            tensor[...] = torch.nan
    return runner


def logits_in_steps(runner, ends, *, crowded=False):
    """Return the logits of PROMPT, cut into steps at `ends`. A crowded step adds a decode and a prefill."""
    out = torch.empty(ends[-1], runner.plan.vocabulary)
    for step, (start, stop) in enumerate(zip([0, *ends], ends, strict=False)):
        ours = chunk(2, stop - start, start)._replace(tokens=PROMPT[start:stop])
        decodes, prefills = ([chunk(0, 1, step)], [chunk(1, 3, 3 * step)]) if crowded else ([], [])
        (decodes if stop - start == 1 else prefills).append(ours)
        backbone = runner.forward(decodes, prefills)
        rows = next(rows for rows, other in backbone.batch.seqs if other is ours)
        out[start:stop] = read_logits(runner, backbone, range(rows.start, rows.stop))
    return out


@pytest.fixture(scope="module")
def prepare(tmp_path_factory):
    @functools.cache
    def path_and_oracle(file):
        path = file.write(tmp_path_factory.mktemp("model"))
        return path, logits_in_steps(make_runner(path, REFERENCE.unfused()), [80])

    return path_and_oracle


def assert_close_enough(file, oracle, logits):
    if file.type in synth_gguf.PLAIN:
        assert relative_error(oracle[: len(logits)], logits) < FLOAT_TOLERANCE
    else:
        assert mean_kl(oracle[: len(logits)], logits) < KL_LIMITS[str(file)]


SPLITS = [
    [80],
    [1, 80],
    [2, 80],
    [3, 80],
    [63, 80],
    [64, 80],
    [65, 80],
    [5, 6, 7, 70, 79, 80],
    list(range(1, 81)),
]


@pytest.mark.parametrize("file", FILES[:2], ids=str)
@pytest.mark.parametrize("crowded", [False, True])
def test_the_fused_reference_is_the_oracle_at_any_split(prepare, file, crowded):
    path, oracle = prepare(file)
    runner = make_runner(path, REFERENCE)
    for ends in SPLITS:
        assert relative_error(oracle, logits_in_steps(runner, ends, crowded=crowded)) < 1e-4, ends


@pytest.mark.parametrize("file", FILES[:3], ids=str)
@pytest.mark.parametrize("counts", [[0], [1], [0, 1]], ids=str)
def test_any_stages_are_the_oracle(prepare, file, counts):
    path, oracle = prepare(file)
    runner = make_runner(path, REFERENCE, ahead=[(REFERENCE, count) for count in counts])
    assert relative_error(oracle, logits_in_steps(runner, [5, 6, 7, 70, 79, 80], crowded=True)) < 1e-4


def test_kernels_run_a_whole_model(tmp_path, model_backend):
    """The smallest hybrid with both kinds of layer, for the interpreter's sake."""
    shape, path = synth_gguf.Shape("qwen35", 4, 64, 64, 1, 1, 64, 260, 2, 4, 16), tmp_path / "model.gguf"
    write_synthetic(path, shape, "Q2_0", 64)
    oracle, logits = (
        logits_in_steps(make_runner(path, device), [3, 4]) for device in (REFERENCE, model_backend)
    )
    limit = 6e-5
    assert mean_kl(oracle, logits) < limit
    assert_mutants_fail(
        path, oracle, lambda mutant: logits_in_steps(make_runner(mutant, REFERENCE), [3, 4]), limit
    )


@needs_gpu
@pytest.mark.parametrize("file", [*DENSE_FILES, *MIXTURE_FILES, *map(Converted, FAMILIES)], ids=str)
def test_every_architecture_runs_whole_on_a_gpu(file, kernel_backend, tmp_path):
    """Rounding to fp16 flips a router's near tie in a few rows of the chunks, but in neither decode."""
    path = file.write(tmp_path)
    oracle, logits = (
        logits_in_steps(make_runner(path, device), [39, 40, 41, 80], crowded=True)
        for device in (REFERENCE, kernel_backend)
    )
    errors = (logits - oracle).norm(dim=-1) / oracle.norm(dim=-1)
    assert errors.median() < 0.015 and errors.quantile(0.95) < 0.04 and errors[39:41].max() < 0.04


@pytest.mark.parametrize("device", ["cpu_backend", pytest.param("kernel_backend", marks=needs_gpu)])
@pytest.mark.parametrize("file", FILES, ids=str)
def test_kernels_are_close_enough_at_any_split_and_in_a_batch(prepare, file, device, request):
    path, oracle = prepare(file)
    runner = make_runner(path, request.getfixturevalue(device))
    for ends in SPLITS:
        for crowded in (False, True):
            assert_close_enough(file, oracle, logits_in_steps(runner, ends, crowded=crowded))


@pytest.mark.parametrize("device", ["cpu_backend", pytest.param("kernel_backend", marks=needs_gpu)])
@pytest.mark.parametrize("file", FILES, ids=str)
def test_no_mutant_is_close_enough(prepare, file, device, request):
    """Each mutant fails on the whole prompt, and on the eight rows that the test of decodes compares."""
    path, oracle = prepare(file)
    for name, mutant in mutants(path).items():
        logits = logits_in_steps(make_runner(mutant, request.getfixturevalue(device)), [80])
        for rows in (8, 80):
            with pytest.raises(AssertionError):
                assert_close_enough(file, oracle, logits[:rows])
                pytest.fail(f"The mutant {name} passes on {rows} rows.")


@pytest.mark.parametrize("device", ["cpu_backend", pytest.param("kernel_backend", marks=needs_gpu)])
@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_a_few_sequences_decode_together(prepare, count, device, request):
    """A step of decodes alone, on both sides of the count at which the matmul changes its method."""
    path, oracle = prepare(FILES[5])
    runner = make_runner(path, request.getfixturevalue(device))
    out = torch.empty(8, count, runner.plan.vocabulary)
    for past, logits in enumerate(out):
        decodes = [chunk(slot, 1, past)._replace(tokens=[PROMPT[past]]) for slot in range(count)]
        logits[:] = read_logits(runner, runner.forward(decodes, []), range(count))
    for logits in out.unbind(1):
        assert_close_enough(FILES[5], oracle, logits)


@needs_gpu
@pytest.mark.parametrize("file", FILES[3:6], ids=str)
def test_overlapping_launches_change_no_bit(prepare, file, kernel_backend):
    path, _ = prepare(file)
    serial = make_runner(path, kernel_backend.with_device(overlaps_launches=False))
    overlapped = make_runner(path, kernel_backend)
    for crowded in (False, True):
        runs = [logits_in_steps(r, [17, *range(18, 81)], crowded=crowded) for r in (serial, overlapped)]
        assert torch.equal(*runs)
