"""Sequences of steps, for the cases of ops that keep state."""

from ringlet.check.harness.inputs import Step, chunk

# These have three decodes in a bucket of four, chunks that end anywhere, and decodes beside prefills.
RAGGED: list[Step] = [
    ([], [chunk(0, 70), chunk(3, 1), chunk(1, 2), chunk(2, 64)]),
    ([chunk(2, 1, 64), chunk(3, 1, 1), chunk(4)], [chunk(0, 131, 70), chunk(1, 1, 2)]),
    ([chunk(0, 1, 201), chunk(1, 1, 3), chunk(4, 1, 1)], []),
]
SHORT: list[Step] = [([], [chunk(0, 17)]), ([chunk(0, 1, 17)], [])]
# These mimic speculative decoding: few tokens, late in their sequences, one chunk across a tile of keys.
DRAFTED: list[Step] = [
    ([], [chunk(0, 61), chunk(1, 3)]),
    ([chunk(2)], [chunk(0, 11, 61), chunk(3, 2), chunk(1, 3, 3)]),
    ([chunk(0, 1, 72)], []),
]
CROWD: list[Step] = [([], [chunk(slot, 1 + slot % 2) for slot in range(16)])]
MOVED: list[Step] = [
    ([], [chunk(0, 5)]),
    ([], [chunk(0, 2, 5, write_slot=1)]),
    ([chunk(1, 1, 7, write_slot=2)], []),
    ([chunk(2, 1, 8)], [chunk(0, 17, 5, write_slot=3)]),
    ([chunk(3, 1, 22), chunk(0, 1, 5)], []),
]
