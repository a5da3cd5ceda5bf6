"""`ringlet check`."""

import os
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Annotated

from typer import Argument, Exit, Option

from ringlet.backends.common.targets import TARGETS
from ringlet.cli.parameters import TargetName, find_target
from ringlet.cli.signals import clean_exit_on_signals
from ringlet.config import EngineConfig
from ringlet.errors import DeviceError, InputError


def check(
    names: Annotated[
        list[str] | None,
        Argument(metavar="[NAME]...", help="Run only the cases whose name contains a NAME."),
    ] = None,
    device: Annotated[
        str,
        Option("--device", metavar="DEVICE", help="Run on auto, cpu, cuda, cuda:N, webgpu or interpreter."),
    ] = "auto",
    imitate: TargetName = None,
    mutate: Annotated[
        bool, Option("--mutate", help="Break each kernel in turn; exactly its cases must fail.")
    ] = False,
    targets: Annotated[
        bool, Option("--targets", help="Only compile, for every GPU target or for --as. Needs no GPU.")
    ] = False,
    quick: Annotated[
        bool, Option("--quick", help="With --targets, compile each kernel only once per target.")
    ] = False,
    list_names: Annotated[bool, Option("--list", help="Print the names of the cases.")] = False,
) -> None:
    """Run every kernel on this machine against a float64 reference."""
    target = find_target(imitate)
    if targets and mutate:
        raise InputError("--targets runs nothing, so there is nothing to mutate. Give one of the two.")
    if quick and not targets:
        raise InputError("--quick works only with --targets. Add --targets, or name some cases.")
    if (targets or device == "interpreter") and not find_spec("triton"):
        raise DeviceError("This needs Triton; run `pip install triton`.")
    if targets:
        os.environ.pop("RINGLET_IMITATE", None)
    elif imitate:
        os.environ["RINGLET_IMITATE"] = imitate

    from ringlet.backends.registry import open_backend
    from ringlet.backends.triton.interpreter import interpreting
    from ringlet.check.cases import select
    from ringlet.check.report import check_mutations, check_targets, check_values

    cases = select(names or [])
    if list_names:
        print(*cases, sep="\n")
        return
    with clean_exit_on_signals():
        if targets:
            passed = check_targets(cases, [target] if target else [*TARGETS.values()], quick=quick)
        else:
            found = open_backend(EngineConfig.parse(device="cpu" if device == "interpreter" else device))
            may_interpret = device in ("auto", "interpreter") and find_spec("triton")
            interprets = may_interpret and not found.info.is_accelerator
            if imitate and not (found.is_cuda or interprets):
                raise InputError("--as is for Triton's kernels. Use --device cuda, or --device interpreter.")
            with interpreting() if interprets else nullcontext(found) as chosen:
                passed = (check_mutations if mutate else check_values)(cases, chosen)
    raise Exit(0 if passed else 1)
