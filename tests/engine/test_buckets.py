import pytest

from ringlet.engine.planning.buckets import bucket_for


@pytest.mark.parametrize(
    ("step", "bucket"),
    [
        ((1, 0), (1, 0)),
        ((3, 2), (4, 16)),
        ((0, 65), (0, 128)),
        ((0, 513), (0, 768)),
        ((17, 2048), (32, 2048)),
    ],
)
def test_a_step_is_rounded_up_to_few_shapes(step, bucket):
    assert bucket_for(*step) == bucket
