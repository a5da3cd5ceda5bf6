"""Prints each CPU kernel with the fewest `sdot` instructions in any of its variants, compiled for Arm.

Numba compiles only for the host. So the Arm form is traced with its instructions under harmless names, and
LLVM gets that code again with the true ones.
"""

import re

import llvmlite.binding as llvm

from ringlet.backends.cpu.core import isa

SDOT, STAND_IN = isa.SDOT, "stand_in_for_sdot"
TBL, OTHER_STAND_IN = isa.TBL, "stand_in_for_tbl"


def main():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for symbol in STAND_IN, OTHER_STAND_IN, "__extendhfsf2", "__truncsfhf2":
        llvm.add_symbol(symbol, 1)  # never called
    isa.ISA, isa.SDOT = isa.ISAS["Arm dot product"]._replace(byte_shuffle=OTHER_STAND_IN), STAND_IN

    from ringlet.backends.cpu.core.kernel import entry_point
    from ringlet.check.cases import CASES
    from tests.support.engines import backend_for

    launches = (
        case.launches(backend_for("cpu")) for case in CASES.values() if not case.gpu_only and not case.repeats
    )
    triple, fewest = "aarch64-unknown-linux-gnu", {}
    machine = llvm.Target.from_triple(triple).create_target_machine("neoverse-n1", "+dotprod")
    for kernel, described in {launch.variant for some in launches for launch in some}:
        text = (
            entry_point(kernel, described).inspect_llvm().replace(STAND_IN, SDOT).replace(OTHER_STAND_IN, TBL)
        )
        module = llvm.parse_assembly(re.sub(r"^target .*", "", text, flags=re.MULTILINE))
        module.triple, module.data_layout = triple, str(machine.target_data)
        count = machine.emit_assembly(module).count("\tsdot\t")
        fewest[kernel.__name__] = min(count, fewest.get(kernel.__name__, count))
    for name, count in fewest.items():
        print(name, count)


if __name__ == "__main__":
    main()
