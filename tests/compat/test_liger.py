import inspect

import pytest
import torch

from checks import assert_accurate
from hopkern.compat.liger import LigerDyT, LigerDyTFunction, liger_dyt
from ops.dyt.oracle import formula


@pytest.mark.parametrize("beta", [True, False])
def test_module_and_function(device, beta):
    module = LigerDyT(24, beta, 0.7).to(device)
    assert list(module.state_dict()) == ["alpha", "gamma", "beta"][: 2 + beta]
    assert module.alpha.tolist() == pytest.approx([0.7])
    for parameter in module.parameters():
        parameter.data += torch.rand_like(parameter)
    x = torch.randn(2, 5, 24, device=device, dtype=torch.bfloat16)
    parameters = module.alpha, module.gamma, module.beta
    out = module(x)
    assert_accurate(out, formula(x.double(), *parameters))
    assert torch.equal(out, liger_dyt(x, *parameters))
    applied = LigerDyTFunction.apply(x, *parameters)
    assert torch.equal(out, applied)
    applied.sum().backward()
    assert_accurate(module.gamma.grad, (module.alpha * x.double()).tanh().sum((0, 1)), floor=5e-5)


def test_signatures_and_checkpoints_are_ligers():
    liger = pytest.importorskip("liger_kernel.transformers")
    functional = pytest.importorskip("liger_kernel.transformers.functional")

    def arguments(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert arguments(LigerDyT) == arguments(liger.LigerDyT)
    assert arguments(liger_dyt) == arguments(functional.liger_dyt)
    torch.testing.assert_close(LigerDyT(8).state_dict(), liger.LigerDyT(8).state_dict())
