"""A Triton kernel, which writes through a raw pointer that torch cannot track. Importing this module needs Triton."""

import triton
import triton.language as tl


@triton.jit
def double_into(source, target, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, 2 * tl.load(source + offsets))
