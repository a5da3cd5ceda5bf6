"""A model as two fused graphs, and the memory that they need. It loads nothing."""

from collections.abc import Iterable

from ringlet.device import Device
from ringlet.graph.memory import plan_memory
from ringlet.graph.rules import RULES, fuse
from ringlet.graph.trace import trace
from ringlet.models import open_model
from ringlet.ops.batch import Bucket
from ringlet.ops.packed_matmul import Matmul, policy
from ringlet.weights import WeightFile

LEAST_PREFILL = 16  # the narrowest tile of a matrix core
LEAST_HEAD_ROWS = 32


def round_up(count: int) -> int:
    """To a power of two, so that few shapes are ever recorded."""
    return count and 1 << (count - 1).bit_length()


def bucket_for(decodes: int, prefill_tokens: int) -> Bucket:
    return Bucket(round_up(decodes), prefill_tokens and max(round_up(prefill_tokens), LEAST_PREFILL))


def most_head_rows(slots: int) -> int:
    return max(round_up(slots), LEAST_HEAD_ROWS)


class Plan:
    """The trunk runs on all of a step's tokens; the head only on those that need logits."""

    def __init__(self, file: WeightFile, device: Device, rules: Iterable[str] = RULES) -> None:
        model = open_model(file)
        rules = [name for name in rules if name not in device.settings.no_fuse]
        self.device, self.vocabulary, self.trained_context = device, model.vocabulary, model.trained_context
        self.trunk = fuse(trace(lambda tokens: model.layers(model.embed(tokens), range(model.depth))), rules)
        self.head = fuse(trace(model.head, model.width), rules)
        model.check_nothing_is_left()

        self.ops = self.trunk.ops() + self.head.ops()
        self.matrices = list(dict.fromkeys(matrix for op in self.ops for matrix in op.matrices()))
        self.caches = {op: cache for op in self.ops if (cache := op.cache(device))}
        self.weight_bytes = sum(matrix.nbytes for matrix in self.matrices)
        self.page_bytes = sum(cache.entry_bytes for cache in self.caches.values() if cache.paged)
        self.slot_bytes = sum(cache.entry_bytes for cache in self.caches.values() if not cache.paged)

    def arena_sizes(self, slots: int, prefill_tokens: int) -> tuple[int, int]:
        """Of the trunk and the head, in fp32 elements, for the largest step."""
        trunk = plan_memory(self.trunk, bucket_for(slots, prefill_tokens).rows, self.device)
        return trunk.size, plan_memory(self.head, most_head_rows(slots), self.device).size

    def unpacking_bytes(self, slots: int, prefill_tokens: int) -> int:
        """The scratch into which weights are unpacked for cuBLAS, if any step does that."""
        steps = (self.trunk, bucket_for(slots, prefill_tokens).rows), (self.head, most_head_rows(slots))
        sizes = (
            policy.scratch_bytes(self.device, op.matrix.type, tokens, op.matrix.rows, op.matrix.width)
            for graph, tokens in steps
            for op in graph.ops()
            if isinstance(op, Matmul)
        )
        return max(sizes) if self.device.kernels == "triton" else 0
