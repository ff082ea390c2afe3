"""Runs the operators' edge cases, and prints the kernels that none of them reached.

python -m stress.edges [OPERATOR ...]
"""

import sys

import torch

import hopkern
from hopkern import _native
from stress.operators import OPERATORS
from stress.placement import Placed


def unreached_kernels(device):
    launched = _native.function("launched_kernels")(device.index).splitlines()
    return sorted({kernel.name for kernel in _native.kernels(device)} - set(launched))


def main(names):
    emulated = _native.build().cuda == "emulated"
    device = torch.device("cpu" if emulated else "cuda:0")
    with hopkern.backend("hopper"):
        for operator in map(OPERATORS.get, names or OPERATORS):
            for spec in operator.edges:
                results = Placed(operator.problem(spec), device).run()
                for x in results.values():  # A copy shows initcheck any byte that was not written.
                    x.cpu()
    print("Not reached:", *unreached_kernels(device), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
