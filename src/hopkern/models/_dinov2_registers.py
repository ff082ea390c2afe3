"""transformers' DINOv2 with registers."""

from transformers.models.dinov2_with_registers import modeling_dinov2_with_registers as stock

from hopkern.models import _dinov2


class Attention(_dinov2.Attention):
    replaces = "Dinov2WithRegistersAttention"


class SelfAttention(_dinov2.SelfAttention):
    replaces = "Dinov2WithRegistersSelfAttention"


class Layer(_dinov2.Layer):
    replaces = "Dinov2WithRegistersLayer"
    kinds = _dinov2.declare(stock, "Dinov2WithRegisters")


FAMILY = _dinov2.family(Attention, SelfAttention, Layer)
