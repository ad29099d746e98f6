"""Facts about torch's ops that decide whether and how a scope can record and repeat them."""

from .devices import refusal_on_device
from .names import ATTENTIONS, CONVOLUTIONS, MATMULS
from .op import KNOWN, Op, describe, tensors_in

__all__ = ["ATTENTIONS", "CONVOLUTIONS", "KNOWN", "MATMULS", "Op", "describe", "refusal_on_device", "tensors_in"]
