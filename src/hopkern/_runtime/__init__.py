"""Private: the C++ library, the choice of back end, and the path that every call takes."""

from hopkern._runtime.operator import Operator, Split, operator
from hopkern._runtime.outputs import Outputs

__all__ = ["Operator", "Outputs", "Split", "operator"]
