"""The few Triton functions that kernels share. A kernel's file holds those that it uses."""

HELPERS = {
    "exp2_flushed": '''
@triton.jit
def exp2_flushed(x):
    """One instruction, where `tl.exp2` spends three more on subnormal results."""
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
''',
    "log2_of_sum": """
@triton.jit
def log2_of_sum(x):
    return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
""",
    "rsqrt": '''
@triton.jit
def rsqrt(x):
    """The instruction that libdevice has for this. To link that library would hold up all other builds."""
    return tl.inline_asm_elementwise("rsqrt.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
''',
    "hold_runs": '''
@triton.jit
def hold_runs(pointer, size: tl.constexpr, narrow: tl.constexpr):
    """Loads nothing. Triton gives each thread 16 bytes of a kernel's narrowest load, and has no other way to ask."""
    lanes = tl.arange(0, size)
    tl.load(pointer.to(tl.pointer_type(narrow)) + lanes, lanes < 0, volatile=True)
''',
    "prefetch": """
@triton.jit
def prefetch(pointer):
    asm: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(asm, "=r,l", [pointer], dtype=tl.int32, is_pure=False, pack=1)
""",
    "publish": '''
@triton.jit
def publish(pointer, bits):
    """Stores 32 bits and a ready flag as one word, so that a reader needs no fence."""
    tl.atomic_xchg(pointer, bits.to(tl.uint32).to(tl.int64) | (1 << 32), sem="relaxed")
''',
    "peek": '''
@triton.jit
def peek(pointer, mask):
    """Published words as they are now. Masked lanes count as ready."""
    return tl.load(pointer, mask, other=1 << 32, volatile=True)
''',
    "sort_row": '''
@triton.jit
def sort_row(x, BITS: tl.constexpr, THREADS: tl.constexpr):
    """A bitonic sort of 2^BITS integers, which exchanges far fewer of them between threads than `tl.sort` does."""
    if 2**BITS > 4 * THREADS:  # the order does not matter yet, so call neighbours those that one thread holds
        x = tl.permute(tl.reshape(x, [2**BITS // (4 * THREADS), THREADS, 4]), [1, 0, 2])
    x = tl.reshape(x, [2] * BITS)  # an axis for each bit of a position, the highest first
    for merged in range(1, BITS + 1):  # unrolled, the code would not fit in the instruction cache
        # Every other run must fall, and it does if its complement rises. The last round's complement is undone.
        for axis in tl.static_range(BITS - 1):
            if (merged == BITS - 1 - axis) | (merged == BITS - axis):
                x ^= -tl.reshape(tl.arange(0, 2), [1] * axis + [2] + [1] * (BITS - axis - 1)).to(x.dtype)
        for axis in tl.static_range(BITS):
            if merged >= BITS - axis:
                is_upper = tl.reshape(tl.arange(0, 2), [1] * axis + [2] + [1] * (BITS - axis - 1)) == 1
                partner = x ^ tl.xor_sum(x, axis, keep_dims=True)
                x = tl.where(is_upper, tl.maximum(x, partner), tl.minimum(x, partner))
    return tl.reshape(x, [2**BITS])
''',
    "repeat": """
@triton.jit
def repeat(x, TIMES: tl.constexpr, AXIS: tl.constexpr):
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    if AXIS == 0:
        return tl.reshape(tl.broadcast_to(x[:, None, :], [ROWS, TIMES, COLUMNS]), [ROWS * TIMES, COLUMNS])
    else:
        return tl.reshape(tl.broadcast_to(x[:, :, None], [ROWS, COLUMNS, TIMES]), [ROWS, COLUMNS * TIMES])
""",
    "interleave": """
@triton.jit
def interleave(even, odd, AXIS: tl.constexpr):
    if AXIS == 0:  # Triton fails where a transposed `interleave` goes to shared memory for a product
        return tl.reshape(tl.permute(tl.join(even, odd), 0, 2, 1), [2 * even.shape[0], even.shape[1]])
    else:
        return tl.interleave(even, odd)
""",
    "deal": """
@triton.jit
def deal(x, AXIS: tl.constexpr):
    if AXIS == 0:
        even, odd = tl.split(tl.reshape(tl.trans(x), [x.shape[1], x.shape[0] // 2, 2]))
        return tl.trans(even), tl.trans(odd)
    else:
        return tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
""",
    "dot_tf32": '''
@triton.jit
def dot_tf32(left, right, total):
    """Tensor cores would cut the low bits off, which makes every product a little too small."""
    left = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,f", [left], tl.float32, is_pure=True, pack=1)
    right = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,f", [right], tl.float32, is_pure=True, pack=1)
    return tl.dot(left, right, total, input_precision="tf32")
''',
    "raise_flag": '''
@triton.jit
def raise_flag(pointer, condition):
    """Sets a flag if the condition holds in any lane, without the reduction or layout change that a store needs."""
    tl.inline_asm_elementwise(
        "{ .reg .pred set; setp.ne.u32 set, $2, 0; @set st.global.u32 [$1], 1; mov.u32 $0, 0; }",
        "=r,l,r",
        [pointer, condition.to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
''',
}


def waiting_function(name: str, count: int) -> str:
    """Polls the `count` words of a slot together. One by one, each would cost another trip to the cache."""
    words, pointer = [f"word{at}" for at in range(count)], f"${count}"
    lines = [
        f".reg .pred pending; .reg .b64 {', '.join(words)};",
        *(f"mov.b64 {word}, ${count + 1 + at};" for at, word in enumerate(words)),
        "again:",
        "setp.eq.b64 pending, word0, 0;",
        *(f"setp.eq.or.b64 pending, {word}, 0, pending;" for word in words[1:]),
        *(f"@pending ld.relaxed.gpu.global.b64 {word}, [{pointer} + {8 * at}];" for at, word in enumerate(words)),
        "@pending bra again;",
        *(f"cvt.u32.u64 ${at}, {word};" for at, word in enumerate(words)),
    ]
    asm = "".join(f"{line}\n        " for line in lines)
    return f'''@triton.jit
def {name}(pointer, {", ".join(words)}):
    """The 32 bits of each word, once all are ready. Each thread spins on its own, with no barrier in the loop."""
    return tl.inline_asm_elementwise(
        """{{
        {asm}}}""",
        "{"=r," * count}l{",l" * count}",
        [pointer, {", ".join(words)}],
        dtype={"tl.uint32" if count == 1 else f"({', '.join(['tl.uint32'] * count)})"},
        is_pure=False,
        pack=1,
    )'''
