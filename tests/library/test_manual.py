import re
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "kernels.md"


def test_the_examples_run_as_written():
    names = {}
    for example in re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL):
        exec(example, names)
    assert (names["y"].shape, names["out"].shape, names["x"].grad.shape) == (
        (8, 256),
        (1, 8, 1, 64),
        (8, 1024),
    )
