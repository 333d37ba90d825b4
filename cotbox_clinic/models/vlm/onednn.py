"""Frozen float32 linear layers through oneDNN.

PyTorch sends float32 matrix products to MKL, which is half as fast on AMD processors.
"""

import copy
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)
_X86_CAPABILITIES = ("AVX2", "AVX512")


def _apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


class _FrozenLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return _apply_linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _apply_linear(gradients[0], context.weight.T, None), None, None


class _OneDnnLinear(nn.Linear):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        apply_linear = _FrozenLinearFunction.apply if inputs.requires_grad else _apply_linear
        outputs: Tensor = apply_linear(inputs, self.weight, self.bias)
        return outputs


@cache
def _is_onednn_usable() -> bool:
    """Probe the operator, which is private to PyTorch and may be removed or changed."""
    if torch.backends.cpu.get_cpu_capability() not in _X86_CAPABILITIES:
        return False
    inputs, weight, bias = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(4, 3), torch.ones(4)
    try:
        return _apply_linear(inputs, weight, bias).equal(nn.functional.linear(inputs, weight, bias))
    except (AttributeError, RuntimeError, TypeError):
        return False


def use_onednn_linear(module: Module) -> Module:
    """Return a copy of `module` that shares its weights and uses oneDNN, or `module` if oneDNN does not apply."""
    weight = next(module.parameters())
    if not (weight.is_cpu and weight.dtype == torch.float32 and _is_onednn_usable()):
        return module
    module_copy = copy.deepcopy(module, {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())})
    for name, layer in list(module_copy.named_modules()):
        if type(layer) is nn.Linear:
            module_copy.set_submodule(name, _OneDnnLinear(layer))
    return module_copy
