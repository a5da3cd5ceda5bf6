import pytest
import torch

from ringlet.backends.base import SamplingMetadata, pending_token
from ringlet.backends.reference.backend import REFERENCE
from ringlet.check.cases.sample import sample_on

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

PROBABILITIES = torch.tensor([0.1, 0.4, 0.05, 0.25, 0.2])


@pytest.fixture(params=["reference", "cpu_backend", "kernel_backend", "webgpu_backend"])
def device(request):
    return REFERENCE if request.param == "reference" else request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1}, [2, 8, 1, 5, 4]),
        ({"temperature": 0.5}, [4, 64, 1, 25, 16]),
        ({"temperature": 1, "top_k": 2}, [0, 8, 0, 5, 0]),
        ({"temperature": 1, "top_p": 0.7}, [0, 8, 0, 5, 4]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.7}, [0, 8, 0, 5, 0]),
        ({"temperature": 0.5, "min_p": 0.2}, [4, 64, 0, 25, 16]),
        ({"temperature": 1, "history": [1, 1], "repeat_penalty": 2}, [10, 16, 5, 25, 20]),
        ({"temperature": 1, "history": [1, 1, 3], "frequency_penalty": 0.693147}, [4, 4, 2, 5, 8]),
        ({"temperature": 1, "history": [1, 1, 3], "presence_penalty": 0.693147}, [4, 8, 2, 5, 8]),
    ],
)
def test_each_token_owns_its_share_of_the_uniform(device, settings, weights):
    shares = torch.tensor(weights) / sum(weights)
    edges = [
        (token, float(shares[:token].sum() + place * shares[token]))
        for token in range(5)
        for place in (0.01, 0.99)
        if weights[token]
    ]
    samples = [SamplingMetadata(slot, uniform=uniform, **settings) for slot, (_, uniform) in enumerate(edges)]
    assert sample_on(device, PROBABILITIES.log().repeat(len(samples), 1), samples) == [
        token for token, _ in edges
    ]


def test_unused_ids_are_never_drawn(device):
    samples = [
        SamplingMetadata(0),
        SamplingMetadata(1, uniform=0.0, temperature=1),
        SamplingMetadata(2, uniform=1 - 1e-9, temperature=1),
    ]
    assert sample_on(device, PROBABILITIES.log().repeat(3, 1), samples, allowed=[0, 0, 1, 1, 0]) == [3, 2, 3]


def test_greedy_takes_the_first_of_a_tie_and_penalizes_an_unread_token(device):
    logits = torch.zeros(2, 200).index_fill(1, torch.tensor([0, 3, 150]), 5)
    assert sample_on(
        device, logits, [SamplingMetadata(0), SamplingMetadata(1, [pending_token(2)], presence_penalty=1)]
    ) == [0, 3]


@pytest.mark.parametrize("settings", [{}, {"temperature": 1}, {"temperature": 1, "top_k": 3, "top_p": 0.5}])
def test_damaged_logits_still_give_a_token_on_a_cpu(cpu_backend, settings):
    logits = torch.tensor([[torch.nan], [-torch.inf], [torch.inf]]).repeat(1, 40)
    samples = [SamplingMetadata(slot, uniform=0.5, **settings) for slot in range(3)]
    assert set(sample_on(cpu_backend, logits, samples)) <= set(range(40))
