"""The interpreter, on hand-written IR of every level."""

import pytest
import torch
from stepwell.dialects.text import parse_module
from stepwell.ir.errors import StepwellError
from stepwell.runtime import calls
from stepwell.runtime.interpreter import interpret
from stepwell.tensor_memory import shares_memory
from torch.testing import assert_close


def T(shape, dtype="f32", strides=None):
    return f"!prim.tensor<[{shape}], {dtype}" + (f", strides=[{strides}]>" if strides else ">")


def run(parameters, body, results, arguments, top="", **options):
    """Runs a `@main` whose parameters and results are given as {name: type}."""
    types = ", ".join(results.values())
    returned = f"{', '.join(f'%{name}' for name in results)} : {types}" if results else ""
    text = f"""builtin.module {{
      host.symbol(s0, hint=8)
      host.symbol(u0, hint=8)
      {top}
      func.func @main({", ".join(f"%{name}: {type_}" for name, type_ in parameters.items())}) -> ({types}) {{
        {body}
        func.return {returned}
      }}
    }}"""
    return interpret(parse_module(text), arguments, "cpu", **options)


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("callee", "message"),
    [
        ("aten.from_file.default", "refusing"),
        ("aten.no_such_op.default", "has no op"),
        ("aten.add.op", "has no op"),
        ("load_library.x.y", "has no op"),
        ("aten.mm.default", "aten.mm.default failed"),
    ],
)
def test_bad_calls_name_their_cause(callee, message):
    with pytest.raises(StepwellError, match=message):
        calls.call(callee, [torch.ones(2), torch.ones(2)], {})


def test_conform_copies_only_when_it_must():
    x = torch.arange(6.0).view(2, 1, 3)
    assert calls.conform(x, (2, 1, 3), (3, 99, 1), torch.float32) is x
    moved = calls.conform(x, (2, 1, 3), (1, 1, 2), torch.float32)
    assert moved.stride() == (1, 1, 2) and moved.tolist() == x.tolist()
    assert calls.conform(torch.ones(2, 3), (2, 3), (0, 1), torch.float32).stride() == (0, 1)
    assert not calls.conform(torch.tensor([1j]).conj(), (1,), (1,), torch.complex64).is_conj()
    with pytest.raises(StepwellError, match="shape"):
        calls.conform(x, (6,), (1,), torch.float32)
    with pytest.raises(StepwellError, match=r"model.py:3: .*torch.int64, but PyTorch gave one of torch.float32"):
        calls.conform(x, (2, 1, 3), (3, 3, 1), torch.int64, "model.py:3")


def test_copies_keep_their_strides():
    assert calls.copy_of(torch.ones(4, 6)[:, ::2]).stride() == (6, 2)
    assert calls.copy_of(torch.ones(3).expand(2, 3)).stride() == (0, 1)


def test_aten_views_and_mutation_are_real():
    x = torch.zeros(5)
    body = f"""%tail = aten.call @aten.slice.Tensor(%x, 0, 1, s0) : {T("s0 - 1")}
               %y = aten.call @aten.add_.Tensor(%tail, s0, alpha=2) : {T("s0 - 1")}"""
    (y,) = run({"x": T("s0")}, body, {"y": T("s0 - 1")}, [x])
    assert x.tolist() == [0, 10, 10, 10, 10] and shares_memory(x, y)


def test_a_call_reveals_a_size():
    body = f"""%found = aten.call @aten.nonzero.default(%x) : {T("u0, 1", "i64")}
               host.guard(gt(u0, 0), message="nothing found")
               %y = aten.call @aten.ones.default([2 * u0], dtype=i8, device=device, layout=layout("strided"))
                   : {T("2 * u0", "i8")}"""
    program = {"x": T("2 * s0 + 1")}, body, {"y": T("2 * u0", "i8")}
    same(run(*program, [torch.tensor([1.0, 0, 1])])[0], torch.ones(4, dtype=torch.int8))
    with pytest.raises(StepwellError, match="nothing found"):
        run(*program, [torch.zeros(3)])
    with pytest.raises(StepwellError, match="argument 0"):
        run(*program, [torch.ones(4)])


def test_results_get_the_traced_strides_on_another_device():
    body = f"""%y = aten.call @aten.neg.default(%x) : {T("2, 3", strides="1, 2")}"""
    top = 'host.signature(device="cuda", inputs=((#0,), {}), outputs=#0)'
    (y,) = run({"x": T("2, 3")}, body, {"y": T("2, 3", strides="1, 2")}, [torch.ones(2, 3)], top)
    assert y.stride() == (1, 2)


LOOP = f"""%y = aten.call @higher_order.while_loop(region(0), region(1), (%x,), ()) : {T("")} (%a: {T("")}) {{
             %more = aten.call @aten.lt.Scalar(%a, 10) : {T("", "i1")}
             prim.yield(%more) attributes {{bare}}
           }} (%b: {T("")}) {{
             %next = aten.call @aten.mul.Tensor(%b, 1.7) : {T("")}
             prim.yield(%next)
           }}"""


def test_regions_run_narrow_and_widened():
    x = torch.tensor(3.0)
    same(run({"x": T("")}, LOOP, {"y": T("")}, [x])[0], x * 1.7 * 1.7 * 1.7)
    same(run({"x": T("")}, LOOP, {"y": T("")}, [x], widen=True)[0], x.double() * 1.7 * 1.7 * 1.7)


def test_widening_keeps_masks_bits_and_random_numbers():
    half = T("64", "f16")
    body = f"""%h = aten.call @aten._to_copy.default(%x, dtype=f16) : {half}
               %sum = aten.call @aten.add.Tensor(%h, 2048) : {half}
               %mask = aten.call @aten.eq.Scalar(%sum, 2048) : {T("64", "i1")}
               %bits = aten.call @aten.view.dtype(%sum, i16) : {T("64", "i16")}
               %noise = aten.call @aten.rand.default([64]) : {T("64")}
               %ramp = aten.call @aten.linspace.default(0, 1, 64) : {T("64")}"""
    results = {"sum": half, "mask": T("64", "i1"), "bits": T("64", "i16"), "noise": T("64"), "ramp": T("64")}
    x = torch.linspace(0.1, 3, 64)
    torch.manual_seed(0)
    total, mask, bits, noise, ramp = run({"x": T("64")}, body, results, [x], widen=True)
    torch.manual_seed(0)
    same(total, x.double() + 2048)
    same(mask, x.half() + 2048 == 2048)
    same(bits, (x.half() + 2048).view(torch.int16))
    same(noise, torch.rand(64).double())
    same(ramp, torch.linspace(0, 1, 64, dtype=torch.float64))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_widening_follows_mutation_through_views(dtype):
    body = f"""%head = aten.call @aten.select.int(%x, 0, 0) : {T("")}
               %same = aten.call @aten.div_.Tensor(%head, 3) : {T("")}
               %y = aten.call @aten.clone.default(%x) : {T("2")}"""
    x = torch.ones(2, dtype=dtype)
    (y,) = run({"x": T("2")}, body, {"y": T("2")}, [x], widen=True)
    assert y.tolist() == [1 / 3, 1]
    same(x, y.to(dtype))


def test_prim_calls_change_no_operand():
    body = f"""%own, %copy = prim.call @aten.add_.Tensor(%x, 1, _updates=[0]) : {T("3")}, {T("3")}
               %seven = scalar.constant(7.0) : {T("")}
               %y = prim.call @aten.select.int(%copy, 0, 1, _through=(0, %seven)) : {T("3")}"""
    x = torch.zeros(3)
    copy, y = run({"x": T("3")}, body, {"copy": T("3"), "y": T("3")}, [x])
    assert (x.tolist(), copy.tolist(), y.tolist()) == ([0, 0, 0], [1, 1, 1], [1, 7, 1])


@pytest.mark.parametrize("strides", ["6, 1", "1, 4"])
@pytest.mark.parametrize(
    ("shape", "index", "expected"),
    [
        ("6, s0", "d1, d0", lambda x: x.T),
        ("6 * s0", "floordiv(d0, 6), mod(d0, 6)", lambda x: x.flatten()),
        ("s0, 3", "s0 - 1 - d0, 2 * d1", lambda x: x.flip(0)[:, ::2]),
        ("2, 6", "1, d1", lambda x: x[1].expand(2, 6)),
        ("s0, 6", "min(d0 + 1, s0 - 1), mod(d1 + 2, 6)", lambda x: x[[1, 2, 3, 3]].roll(-2, 1)),
        ("0, 6", "d0, d1", lambda x: x[:0]),
    ],
)
def test_views(shape, index, expected, strides):
    x = torch.arange(24.0).view(4, 6)
    body = f"%y = prim.view(%x, index=[{index}]) : {T(shape)}"
    same(run({"x": T("s0, 6", strides=strides)}, body, {"y": T(shape)}, [x])[0], expected(x))


@pytest.mark.parametrize(
    ("index", "expected"), [("d0 - 2", [0, 1, 7, 8, 9]), ("2 * d0 - 2", [0, 7, 9, 3, 4]), ("d0 + 5", [0, 1, 2, 3, 4])]
)
def test_pad(index, expected):
    five = T("5", "i64")
    body = f"%fill = prim.iota(d0) : {five}\n %y = prim.pad(%x, %fill, index=[{index}]) : {five}"
    assert run({"x": T("3", "i64")}, body, {"y": five}, [torch.tensor([7, 8, 9])])[0].tolist() == expected


@pytest.mark.parametrize("bad", [-1, 3])
def test_gather_names_the_line_of_a_bad_index(bad):
    body = f'%y = prim.gather(%x, %i, index=[g0]) : {T("2")} loc("model.py":12:0)'
    program = {"x": T("3"), "i": T("2", "i64")}, body, {"y": T("2")}
    assert run(*program, [torch.arange(3.0), torch.tensor([2, 0])])[0].tolist() == [2, 0]
    with pytest.raises(StepwellError, match=f"model.py:12: index {bad} is out of range"):
        run(*program, [torch.arange(3.0), torch.tensor([0, bad])])


# The composition of maps `x -> a * x + b`, which does not commute.
AFFINE = """(%a0: i64, %b0: i64, %a1: i64, %b1: i64) {
    %slope = scalar.mul(%a0, %a1) : i64
    %scaled = scalar.mul(%b0, %a1) : i64
    %shift = scalar.add(%scaled, %b1) : i64
    scalar.yield(%slope, %shift)
}"""


@pytest.mark.parametrize("length", [0, 1, 2, 7, 12])
@pytest.mark.parametrize("reverse", [False, True])
def test_sweeps_keep_the_order_of_operands(length, reverse):
    row, one = T("s0", "i64"), T("", "i64")
    body = f"""%p, %y = prim.scan(%a, %b, dim=0, reverse={str(reverse).lower()}) : {row}, {row} {AFFINE}
               %q, %z = prim.reduce(%a, %b, dims=[0], identity=[1, 0]) : {one}, {one} {AFFINE}"""
    a, b = torch.arange(length) % 3 + 2, torch.arange(length) + 1
    y, z = run({"a": row, "b": row}, body, {"y": row, "z": one}, [a, b])
    state = 0
    for position in sorted(range(length), reverse=reverse):
        state = a[position] * state + b[position]
        assert y[position] == state
    assert reverse or z == state


def test_fusion_results_have_their_types_strides():
    stored = T("2, 3", "i8", "1, 2")
    body = f"""%y = prim.fusion(%x, rows=2, length=3) : {stored} (%in: {T("2, 3", "i8")}) {{
        %sums = prim.scan(%in, dim=1) : {T("2, 3", "i8")} (%l: i8, %r: i8) {{
          %sum = scalar.add(%l, %r) : i8
          scalar.yield(%sum)
        }}
        %out = prim.materialize(%sums) : {stored}
        prim.yield(%out)
    }}"""
    (y,) = run({"x": T("2, 3", "i8")}, body, {"y": stored}, [torch.full((2, 3), 100, dtype=torch.int8)])
    assert y.stride() == (1, 2) and y[0].tolist() == [100, -56, 44]


def test_a_write_reaches_the_caller_but_not_earlier_values():
    body = f"""%old = prim.view(%x, index=[d0]) : {T("3")}
               %new = scalar.neg(%x) : {T("3")}
               host.write(%x, %new)"""
    for x in (torch.ones(3), torch.ones(6)[::2]):
        (old,) = run({"x": T("3")}, body, {"old": T("3")}, [x])
        assert (old.tolist(), x.tolist()) == ([1, 1, 1], [-1, -1, -1])


def test_host_ops_around_a_prim_kernel():
    top = f"""prim.kernel @negate(rows=s0) (%in: {T("s0")}) {{
        %negated = scalar.neg(%in) : {T("s0")}
        %out = prim.materialize(%negated) : {T("s0")}
        prim.yield(%out)
    }}"""
    body = f"""%all = host.alloc() : {T("s0 + 1")}
               %tail = host.view(%all, offset=1) : {T("s0")}
               host.when(gt(s0, 1)) () {{ host.launch @negate(%x, %tail, outputs=1) }}"""
    program = {"x": T("s0")}, body, {"all": T("s0 + 1")}
    same(run(*program, [torch.ones(2)], top)[0], torch.tensor([torch.nan, -1, -1]))
    assert run(*program, [torch.ones(1)], top)[0].isnan().all()
    with pytest.raises(StepwellError, match=r"after host\.free"):
        run(program[0], body + "\nhost.free(%all)", program[2], [torch.ones(2)], top)


def tile(dtype):
    return f"!kernel.tile<[4], {dtype}>"


def run_kernel(body, x, dtype="f32", grid=1, zeroed="true", **options):
    """Runs a kernel from `%x` to `%y`, which also has a workspace, a fault flag, `%lane` and the length `%n`."""
    buffer = f"!kernel.buffer<{dtype}>"
    top = f"""kernel.func @k(strategy="flat", warps=1)
        (%x: {buffer}, %y: {buffer}, %work: !kernel.buffer<i64>, %flag: !kernel.buffer<i32>, %n: i64) {{
          %range = kernel.range() : {tile("i32")}
          %lane = scalar.cast(%range) : {tile("i64")}
          %zero = scalar.constant(0) : i64
          %one = scalar.constant(1) : i64
          {body}
        }}"""
    main = f"""%out = host.alloc() : {T("s0", dtype)}
               %space = host.alloc(zeroed={zeroed}) : {T("32", "i64")}
               %fault = host.fault_flag(message="a bad index") : {T("1", "i32")}
               host.launch @k(%in, %out, %space, %fault, outputs=3, sizes=[s0], grid={grid})"""
    return run({"in": T("s0", dtype)}, main, {"out": T("s0", dtype)}, [x], top, **options)[0]


def test_masked_lanes_are_poison_and_unmasked_ones_are_checked():
    body = f"""%mask = scalar.le(%lane, %one) : {tile("i1")}
               %v = kernel.load(%x, %lane, %mask) : {tile("f32")}
               kernel.store(%y, %lane, %v)"""
    same(run_kernel(body, torch.ones(4)), torch.tensor([1, 1, torch.nan, torch.nan]))
    with pytest.raises(StepwellError, match="@k: a store at offset 3 is outside %y"):
        run_kernel(body, torch.ones(3))


def test_a_flag_raises_after_its_launch():
    body = f"%bad = scalar.ge(%lane, %n) : {tile('i1')}\n kernel.flag(%flag, %bad)"
    run_kernel(body, torch.ones(4))
    with pytest.raises(StepwellError, match="a bad index"):
        run_kernel(body, torch.ones(3))


def test_a_loop_carries_a_scan():
    body = f"""%four = scalar.constant(4) : i64
        %last = scalar.constant(3) : i32
        %total = scf.for %start = %zero to %n step %four iter_args(%carry = %zero) -> (i64) : i64 {{
          %at = scalar.add(%start, %lane) : {tile("i64")}
          %mask = scalar.lt(%at, %n) : {tile("i1")}
          %v = kernel.load(%x, %at, %mask) : {tile("i64")}
          %local = kernel.scan(%v) : {tile("i64")} (%l: i64, %r: i64) {{
            %sum = scalar.add(%l, %r) : i64
            scalar.yield(%sum)
          }}
          %sums = scalar.add(%carry, %local) : {tile("i64")}
          kernel.store(%y, %at, %sums, %mask)
          %next = kernel.extract(%sums, %last) : i64
          scf.yield %next : i64
        }}"""
    x = torch.arange(10)
    same(run_kernel(body, x, "i64"), x.cumsum(0))


def test_lanes_of_an_atomic_see_each_other():
    body = f"""%first = kernel.broadcast(%zero) : {tile("i64")}
               %before = kernel.atomic(%work, %first, %lane, combine="add") : {tile("i64")}
               kernel.store(%y, %lane, %before)"""
    assert run_kernel(body, torch.arange(4), "i64").tolist() == [0, 0, 1, 3]


TICKET = '%id = kernel.atomic(%work, %zero, %one, combine="add") : i64'
LAUNCH_ORDER = "%block = kernel.program_id() : i32\n %id = scalar.cast(%block) : i64"


def chain(numbering, dtype):
    """Each block publishes its element, and stores that of the block before it."""
    return f"""{numbering}
        %two = scalar.constant(2) : i64
        %earlier = scalar.mul(%id, %two) : i64
        %slot = scalar.add(%earlier, %two) : i64
        %own = kernel.load(%x, %id) : {dtype}
        kernel.publish(%work, %slot, %own)
        %has_earlier = scalar.gt(%id, %zero) : i1
        scf.if %has_earlier {{
          %slots = kernel.broadcast(%earlier) : {tile("i64")}
          %found = kernel.lookback(%work, %slots, %has_earlier) : {tile(dtype)}
          %head = scalar.constant(0) : i32
          %value = kernel.extract(%found, %head) : {dtype}
          kernel.store(%y, %id, %value)
        }}"""


@pytest.mark.parametrize("seed", [None, 0, 1])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("f32", torch.float32),
        ("f64", torch.float64),
        ("i64", torch.int64),
        ("bf16", torch.bfloat16),
        ("i1", torch.bool),
    ],
)
def test_values_pass_between_blocks_in_any_order(name, dtype, seed):
    x = (torch.arange(-6, 6, dtype=torch.float64) * 12345678912.3).to(dtype)
    same(run_kernel(chain(TICKET, name), x, name, grid=12, block_order_seed=seed)[1:], x[:-1])


def test_counting_on_launch_order_deadlocks():
    x = torch.arange(15.0)
    same(run_kernel(chain(LAUNCH_ORDER, "f32"), x, grid=15)[1:], x[:-1])
    with pytest.raises(StepwellError, match="deadlock"):
        run_kernel(chain(LAUNCH_ORDER, "f32"), x, grid=15, block_order_seed=0)


def test_a_workspace_must_be_zeroed():
    with pytest.raises(StepwellError, match="not zeroed"):
        run_kernel(chain(LAUNCH_ORDER, "f32"), torch.ones(2), grid=2, zeroed="false")
