"""Prints each CPU kernel with the fewest `sdot` instructions in any of its variants, compiled for Arm.

Numba compiles only for the host. So the Arm form is traced with its instructions under harmless names, and
LLVM gets that code again with the true ones.
"""

import re

import llvmlite.binding as llvm

from ringlet.ops.cpu import forms

SDOT, STAND_IN = forms.SDOT, "stand_in_for_sdot"
TBL, OTHER_STAND_IN = forms.TBL, "stand_in_for_tbl"


def main():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for symbol in STAND_IN, OTHER_STAND_IN, "__extendhfsf2", "__truncsfhf2":
        llvm.add_symbol(symbol, 1)  # never called
    forms.FORM, forms.SDOT = forms.FORMS["Arm dot product"]._replace(byte_shuffle=OTHER_STAND_IN), STAND_IN

    from ringlet.check.cases import CASES
    from ringlet.device import pick_device
    from ringlet.ops.cpu.kernel import entry_point

    launches = (
        case.launches(pick_device("cpu")) for case in CASES.values() if not case.gpu_only and not case.repeats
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
