"""The name of every kernel that the package launches, read from its source."""

import re
from pathlib import Path

import ringlet.ops

KERNELS = {
    name
    for path in Path(ringlet.ops.__file__).parent.rglob("*.py")
    for name in re.findall(r"(?<!class )KernelLaunch\(\s*(\w+)", path.read_text(encoding="utf-8"))
}
