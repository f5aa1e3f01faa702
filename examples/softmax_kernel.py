"""A CuteDSL softmax over the rows of a matrix, with two hooks. softmax_template.py makes it a template."""

import cutlass
from cutlass import Float32, cute


@cute.jit
def across_warp(value, combine: cutlass.Constexpr):
    for step in cutlass.range_constexpr(5):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, 1 << step))
    return value


@cute.kernel
def one_warp_a_row(x: cute.Tensor, out: cute.Tensor, score, finish):
    thread, row = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    peak, total = Float32(float("-inf")), Float32(0)
    for column in range(thread, x.shape[1], 32):
        peak = cute.arch.fmax(peak, score(x[row, column], row, column))
    peak = across_warp(peak, cute.arch.fmax)
    for column in range(thread, x.shape[1], 32):
        total += cute.math.exp(score(x[row, column], row, column) - peak)
    total = across_warp(total, lambda left, right: left + right)
    for column in range(thread, x.shape[1], 32):
        share = cute.math.exp(score(x[row, column], row, column) - peak) / total
        out[row, column] = finish(share, column).to(out.element_type)


@cute.jit
def softmax(x: cute.Tensor, out: cute.Tensor, score, finish, stream):
    one_warp_a_row(x, out, score, finish).launch(grid=(x.shape[0], 1, 1), block=(32, 1, 1), stream=stream)
