"""Prints each CPU kernel with the fewest `sdot` instructions in any of its variants, compiled for Arm.

Numba emits LLVM's IR for the host, but that holds nothing of the host but its name.
"""

import llvmlite.binding as llvm
from numba.core.compiler_lock import global_compiler_lock

from ringlet.backends.cpu.core import isa


def main():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    isa.ISA = isa.ISAS["Arm dot product"]

    from ringlet.backends.cpu.compiler.entry import link, optimize
    from ringlet.backends.cpu.core.threads import LOOPS
    from ringlet.check.cases import CASES
    from tests.support.engines import backend_for

    launches = (
        case.launches(backend_for("cpu"))
        for case in CASES.values()
        if not (case.gpu_only or case.repeats or case.offloads)
    )
    triple, fewest = "aarch64-unknown-linux-gnu", {}
    machine = llvm.Target.from_triple(triple).create_target_machine("neoverse-n1", "+dotprod")
    for variant in {*LOOPS, *(launch.variant for some in launches for launch in some)}:
        with global_compiler_lock:
            module = link(variant)
        module.triple, module.data_layout = triple, str(machine.target_data)
        optimize(module, machine)
        count = machine.emit_assembly(module).count("\tsdot\t")
        fewest[variant.kernel.name] = min(count, fewest.get(variant.kernel.name, count))
    for name, count in fewest.items():
        print(name, count)


if __name__ == "__main__":
    main()
