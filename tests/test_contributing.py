"""The worked examples of CONTRIBUTING.md, imported under the names that it gives their files."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

from ringlet.backends.reference.backend import REFERENCE
from ringlet.backends.registry import BACKENDS
from ringlet.check.trial import attempt
from ringlet.config import EngineConfig
from ringlet.errors import DeviceError
from ringlet.gguf import GGUFFile
from ringlet.models import ARCHITECTURES
from ringlet.weights import WeightFile
from tests.support.engines import backend_for, logits_of, new_engine
from tests.support.model_files import PROMPT, Converted, relative_error, tensors_of, write_floats

GUIDE = (Path(__file__).parents[1] / "CONTRIBUTING.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def examples(tmp_path_factory, kernel_backend):
    folder, modules = tmp_path_factory.mktemp("examples"), {}
    with pytest.MonkeyPatch.context() as patch:
        for file, source in re.findall(r"```python\n# src/(\S+)\n(.*?)```", GUIDE, re.DOTALL):
            (path := folder / file).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source, encoding="utf-8")
            name = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            spec = importlib.util.spec_from_file_location(name, path)
            modules[name] = importlib.util.module_from_spec(spec)
            patch.setitem(sys.modules, name, modules[name])
            spec.loader.exec_module(modules[name])
        yield modules


@pytest.fixture
def eager(examples):
    return examples["ringlet.backends.eager"].EagerBackend.open(EngineConfig())


def test_the_op_passes_its_case_on_every_backend(examples, kernel_backend, cpu_backend, eager):
    ((_, case),) = examples["ringlet.check.cases.softsign"].cases()
    outcomes = [attempt(case, backend) for backend in (kernel_backend, cpu_backend, eager)]
    assert [(each.passed, each.kernels) for each in outcomes] == [
        (True, ["softsign"]),
        (True, ["softsign_rows"]),
        (True, []),
    ]


def test_the_architecture_runs_on_the_kernels(examples, cpu_backend, tmp_path, monkeypatch):
    path = Converted("llama").write(tmp_path)
    sequential = logits_of(new_engine(WeightFile(path), REFERENCE, context=128), PROMPT)
    tensors = {name: x for name, x in tensors_of(path).items() if "ffn_norm" not in name}
    file = WeightFile(write_floats(tmp_path / "parallel.gguf", GGUFFile(path).metadata, tensors))
    monkeypatch.setitem(ARCHITECTURES, "llama", examples["ringlet.models.parallel"].Parallel)
    expected, logits = (
        logits_of(new_engine(file, each, context=128), PROMPT) for each in (REFERENCE, cpu_backend)
    )
    assert relative_error(expected, logits) < 0.005 < relative_error(sequential, logits)


def test_a_backend_refuses_at_load_an_op_that_it_cannot_lower(eager, tmp_path, monkeypatch):
    monkeypatch.setitem(BACKENDS, "eager", type(eager).open)
    with pytest.raises(DeviceError, match=r"The eager CPU has no kernel for (Embed|RMSNorm)"):
        new_engine(WeightFile(Converted("llama").write(tmp_path)), backend_for("eager"))
