import torch

from ringlet.graph.segment import Segment
from ringlet.ops.batch import Batch, Bucket
from ringlet.ops.op import Context, Store
from ringlet.ops.sample import Sampler


def make_sampler(device, logits, drawable=None):
    latest = torch.zeros(len(logits) + 1, dtype=torch.int32, device=device.place)
    context = Context(
        device, Store(device), Batch(Bucket(len(logits), 0), device, max_pages=0, latest=latest), {}
    )
    drawable = torch.tensor(drawable or [1] * logits.shape[1], dtype=torch.int8, device=device.place)
    return Sampler(context, logits.to(device.place, copy=True), drawable, max_history=64)


def draw_on(device, logits, draws, drawable=None):
    sampler = make_sampler(device, logits, drawable)
    sampler.load(draws)
    Segment(sampler.bind(), device).run()
    return sampler.context.batch.latest.tolist()[: len(draws)]
