"""What a trace would lose: Python state, and calls that leave no node."""

import collections
import functools
import warnings
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import stepwell
import torch
from harness import DEVICE, check, on_device
from stepwell import StepwellError
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close


class Stateful(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.plain, self.plains = step, torch.zeros(2, device=DEVICE), [torch.zeros(2, device=DEVICE)]
        self.register_buffer("first", torch.zeros(2, device=DEVICE))
        self.register_buffer("second", torch.ones(2, device=DEVICE))

    def forward(self, x):
        return self.step(self, x)


def add_to_attribute(self, x):
    self.plain = self.plain + x
    return self.plain * 1


def add_to_list(self, x):
    self.plains[0] = self.plains[0] + x
    return self.plains[0] * 1


def count_in_attribute(self, x):
    self.plain = self.plain + 1
    return self.plain * x


@pytest.mark.parametrize("step", [add_to_attribute, add_to_list, count_in_attribute])
def test_state_in_a_plain_attribute_is_refused(step):
    model = Stateful(step)
    with pytest.raises(StepwellError, match=r"keeps state in '(plain|plains\[0\])'"):
        stepwell.compile(model, torch.ones(2, device=DEVICE))
    assert model.plain.tolist() == model.plains[0].tolist() == [0, 0]


@dataclass(slots=True)
class Slotted:
    total: torch.Tensor


TOTAL = torch.zeros(2, device=DEVICE)


@pytest.mark.parametrize("place", ["module", "object", "slot", "dict", "nonlocal", "global"])
def test_state_that_a_function_captures_is_refused_and_left_as_it_was(place):
    total = TOTAL
    module, plain, slotted, table = Stateful(return_old), SimpleNamespace(total=total), Slotted(total), {"total": total}

    def program(x):
        nonlocal total
        global TOTAL
        match place:
            case "module":
                return module(x) + 1
            case "object":
                plain.total = new = plain.total + x
            case "slot":
                slotted.total = new = slotted.total + x
            case "dict":
                table["total"] = new = table["total"] + x
            case "nonlocal":
                total = new = total + x
            case "global":
                TOTAL = new = TOTAL + x
        return new

    with pytest.raises(StepwellError, match="keeps state in"):
        stepwell.compile(program, torch.ones(2, device=DEVICE))
    for kept in (module.first, plain.total, slotted.total, table["total"], total, TOTAL):
        assert kept.tolist() == [0, 0]


def test_tensors_that_no_call_will_store_get_a_warning():
    def fill(self, x):
        self.late = x * 2 if self.late is None else self.late + x
        return self.late + 1

    def update(x, state):
        state["h"] = state["h"] + x
        return state["h"] * 2

    x, model, seen = torch.ones(2, device=DEVICE), Stateful(fill), []
    model.register_buffer("late", None)
    with pytest.warns(UserWarning, match="will not set 'late'"):
        assert stepwell.compile(model, x)(x).tolist() == [3, 3]
    with pytest.warns(UserWarning, match=r"will not set 'seen\[0\]'"):
        stepwell.compile(lambda x: seen.append(x * 2) or x + 1, x)
    with pytest.warns(UserWarning, match=r"will not set 'input 1\.h' in their inputs"):
        stepwell.compile(update, (x, {"h": x * 0}))
    assert model.late is None and seen == []


def test_assigning_to_a_parameter_is_refused():
    def step(self, x):
        self.weight = torch.nn.Parameter(self.weight + x, requires_grad=False)
        return self.weight * 1

    model = Stateful(step)
    model.weight = weight = torch.nn.Parameter(torch.zeros(2, device=DEVICE))
    with pytest.raises(StepwellError, match="assigns to the parameter 'weight'"):
        stepwell.compile(model, torch.ones(2, device=DEVICE))
    assert model.weight is weight


@pytest.mark.parametrize(
    ("first", "message"),
    [
        (
            lambda second: second.long(),
            "assigns torch.float32 of shape .2. to the buffer 'first', which holds torch.int64",
        ),
        (lambda second: second.sum(), r"which holds torch.float32 of shape \[\]"),
        (lambda second: second, "shares memory"),
        (lambda second: second.sum().expand(2), "shares memory"),
    ],
    ids=["dtype", "shape", "tied", "expanded"],
)
def test_an_assignment_that_no_copy_can_stand_for_is_refused(first, message):
    model = Stateful(return_old)
    model.first = first(model.second)
    with pytest.raises(StepwellError, match=message):
        stepwell.compile(model, torch.ones(2, device=DEVICE))


def test_an_export_that_changes_a_buffers_dtype_is_refused():
    model = Stateful(return_old)
    model.first = model.first.long()
    with pytest.raises(StepwellError, match=r"which holds torch\.int64"):
        stepwell.compile(torch.export.export(model, (torch.ones(2, device=DEVICE),)))


@pytest.mark.parametrize("is_captured", [False, True])
def test_compiling_changes_no_tensor(is_captured):
    def step(self, x):
        self.plain += 1
        self.first.sub_(2).mul_(2)
        self.plains[0][1:].add_(3)
        return x * self.plain + self.first + self.plains[0]

    ours, theirs, x = Stateful(step), Stateful(step), torch.ones(2, device=DEVICE)
    compiled = stepwell.compile((lambda x: ours(x)) if is_captured else ours, x)
    for _ in range(3):
        torch.testing.assert_close(compiled(x), theirs(x))


def test_a_captured_parameter_is_live():
    model, x = torch.nn.Linear(2, 1, device=DEVICE), torch.ones(2, device=DEVICE)
    compiled = stepwell.compile(lambda x: model(x), x)
    model.weight.data = model.weight.data + 10
    torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize("read", [lambda k: k.item(), lambda k: float(k * 2), lambda k: k.tolist()], ids=range(3))
def test_reading_a_captured_tensor_into_python_gives_a_warning(read):
    scale, x = torch.tensor(2.0), torch.ones(2)
    with pytest.warns(UserWarning, match="keep the value that it has now"):
        stepwell.compile(lambda x: x * read(scale), x)
    with warnings.catch_warnings(action="error", category=UserWarning):
        stepwell.compile(lambda x: x * scale * read(torch.tensor(3.0)) * scale.numel(), x)


def test_a_dict_must_keep_its_order():
    x = torch.ones(2)
    compiled = stepwell.compile(lambda table: torch.cat([*table.values()]), ({"a": x, "b": x * 2},))
    with pytest.raises(StepwellError, match="in that order"):
        compiled({"b": x * 2, "a": x})


def test_an_attribute_that_is_only_set_gets_a_warning():
    def step(self, x):
        self.plain = x * 2
        return self.plain + 1

    x = torch.ones(2, device=DEVICE)
    with pytest.warns(UserWarning, match="will not set 'plain'"):
        assert stepwell.compile(Stateful(step), x)(x).tolist() == [3, 3]


def return_old(self, x):
    old, self.first = self.first, self.first + x
    return old


def shift(self, x):
    old = self.second[1:]
    self.first, self.second = self.second + x, self.first * 2
    return old


def add_in_place(self, x):
    old = self.first
    self.first += x
    return old


@pytest.mark.parametrize("step", [return_old, shift, add_in_place])
def test_assigning_to_a_buffer_leaves_its_old_tensor_as_in_eager(step):
    ours, theirs, x = Stateful(step), Stateful(step), torch.ones(2, device=DEVICE)
    compiled = stepwell.compile(ours, x)
    for _ in range(3):
        torch.testing.assert_close(compiled(x), theirs(x))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_assigning_to_data_is_refused():
    def program(x):
        x.data = x * 2
        return x + 1

    with pytest.raises(StepwellError, match=r"\.data cannot be traced"):
        stepwell.compile(program, torch.ones(2))


def change_contiguous_input(x):
    return x.contiguous().add_(1) * 2, x * 3


def change_contiguous_temporary(x):
    doubled = x * 2
    doubled.contiguous().add_(1)
    return doubled


@pytest.mark.parametrize("program", [change_contiguous_input, change_contiguous_temporary])
def test_contiguous_copies_inputs_of_other_strides(program):
    with pytest.warns(UserWarning, match="strides"):
        check(program, torch.randn(3, 3), also=[(torch.randn(3, 3).t(),)], kernels=1)


def test_contiguous_gives_the_very_tensor():
    def program(x):
        doubled = x * 2
        doubled.contiguous().contiguous().t_()
        return doubled + 1

    check(program, torch.randn(2, 3))


@pytest.mark.parametrize("body", [lambda each: 2.5 - each, lambda each: each.neg().mul_(3)], ids=["number", "write"])
def test_a_vmap_over_single_elements(body):
    program, x = torch.vmap(body), torch.randn(5, device=DEVICE)
    torch.compiler.reset()
    for compiled in (stepwell.compile(program, (x,)), torch.compile(program, backend="stepwell")):
        assert_close(compiled(x), program(x))


def test_a_changed_input_is_returned_as_itself_beside_a_vmap():
    check(lambda x, y: (x.add_(torch.vmap(torch.sin)(y)), y * 2), torch.randn(4, 3), torch.randn(4, 3))


def test_an_export_that_leaves_torch_function_off_spoils_nothing():
    """As one can that fails inside Dynamo, whether it is ours or the user's own."""
    switch = torch._C.DisableTorchFunction()

    def fail(x):
        switch.__enter__()
        raise ValueError("inside Dynamo")

    with pytest.raises(StepwellError, match="export failed"):
        stepwell.compile(fail, (torch.ones(2),))
    assert torch._C._is_torch_function_enabled()
    with torch._C.DisableTorchFunction():
        assert "contiguous" in str(stepwell.import_program(lambda x: x.contiguous() + 1, (torch.ones(2),)))


def test_attention_that_repeats_an_operand_is_traced_after_one_that_captures_a_tensor():
    def biased(q, k, v, bias):
        return flex_attention(q, k, v, lambda score, b, h, m, n: score + bias[m])

    def shared(q, k):
        return flex_attention(q, k, k, lambda score, b, h, m, n: score + 1)

    torch.compiler.reset()
    q, k, v = (torch.randn(1, 1, 16, 16) for _ in range(3))
    stepwell.import_program(biased, (q, k, v, torch.ones(16)))
    assert "flex_attention" in str(stepwell.import_program(shared, (q, k)))


def test_an_export_that_merged_two_inputs_gives_a_warning(tmp_path):
    class Difference(torch.nn.Module):
        def forward(self, a, b):
            return a - 2 * b

    x = torch.ones(2)
    torch.export.save(exported := torch.export.export(Difference(), (x, x)), tmp_path / "merged.pt2")
    for program in (exported, tmp_path / "merged.pt2"):
        with pytest.warns(UserWarning, match="were one tensor when this program was exported"):
            stepwell.import_program(program)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert stepwell.compile(Difference(), (x, x))(x, x * 0).tolist() == [1, 1]


@pytest.mark.parametrize("place", ["a new object", "the class"])
def test_state_behind_an_object_or_a_class_is_refused(place):
    class Model(torch.nn.Module):
        total = torch.zeros(2)

        def forward(self, x):
            return self.in_class(x) if place == "the class" else self.in_object(x)

        def in_class(self, x):
            Model.total = Model.total + x
            return Model.total

        def in_object(self, x):
            self.state = Slotted(self.state.total + x)
            return self.state.total

    model = Model()
    model.state = Slotted(torch.zeros(2))
    with pytest.raises(StepwellError, match="keeps state in"):
        stepwell.compile(model, torch.ones(2))
    assert model(torch.ones(2)).tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore:compiled calls will not set")
def test_eager_calls_still_work_after_tracing_has_filled_a_cache():
    cached, lazy = functools.lru_cache(lambda count: torch.arange(count)), SimpleNamespace(length=0, table=None)

    def program(x):
        if lazy.length < len(x):
            lazy.length, lazy.table = len(x), torch.arange(len(x))
        return x + cached(2) + lazy.table

    x = torch.ones(2)
    assert stepwell.compile(program, x)(x).tolist() == program(x).tolist() == [1, 3]


def test_proxies_among_the_attributes_do_no_harm():
    model, table = torch.nn.ReLU(), collections.OrderedDict(a=1)
    vars(model)["helper"] = SimpleNamespace(dead=weakref.proxy(torch.nn.ReLU()), live=weakref.proxy(table))
    assert stepwell.compile(model, torch.ones(1))(-torch.ones(1)) == 0


def _assigned(x):
    total = torch.tensor([0.0], device=x.device)
    total[0] = x.sum()
    return x * total.item()


def _increased_by_a_number(x):
    total = torch.tensor(0.0, device=x.device)
    total += x[0].item()
    return x * total.item()


def _changed_through_a_view(x):
    position = torch.tensor([0], device=x.device)
    position.view(()).add_(x[0].long())
    return x * position.item()


def _changed_in_a_list(x):
    first = x[:1] * 1
    before = first.item()
    torch._foreach_add_([first], 1)
    return x * before + first.item()


@pytest.mark.parametrize("program", [_assigned, _increased_by_a_number, _changed_through_a_view, _changed_in_a_list])
def test_a_number_is_read_from_a_tensor_as_it_is_after_a_write(program):
    example, other = on_device([torch.tensor([1.0, 2.0, 3.0]), torch.tensor([2.0, 5.0, 7.0])])
    compiled = stepwell.compile(program, (example,))
    assert torch.equal(compiled(example), program(example))
    assert torch.equal(compiled(other), program(other))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this PyTorch lets no branch change a tensor")
def test_a_number_is_read_from_a_literal_as_a_branch_left_it():
    def program(x):
        count = torch.tensor(0, device=x.device)
        return torch.cond(x.sum() > 0, lambda: count.add_(1) * 2, lambda: count * 2, ()), count.item()

    (x,) = on_device([torch.ones(2)])
    compiled = stepwell.compile(program, (x,))
    assert (compiled(x), compiled(-x)) == ((2, 1), (0, 0))


@pytest.mark.filterwarnings("ignore:compiled calls will not set")
def test_tracing_again_for_a_changed_literal_leaves_no_fake_behind():
    state = SimpleNamespace(doubled=None)

    def program(x):
        if state.doubled is None:
            state.doubled = x * 2
        return _assigned(state.doubled)

    example, other = on_device([torch.ones(2), torch.tensor([1.0, 2.0])])
    compiled = stepwell.compile(program, (example,))
    assert state.doubled is None
    assert compiled(other).tolist() == [12, 24]


def test_what_a_branch_checks_of_a_number_holds_only_there():
    def program(x, factor):
        def checked(x):
            number = factor.item()
            torch._check(number == 3)
            return x * number

        return torch.cond(factor == 3, checked, lambda x: x + 1, (x,)) * factor.item()

    x, three, five = on_device([torch.tensor([1.0, 2.0, 3.0]), torch.tensor(3), torch.tensor(5)])
    compiled = stepwell.compile(program, (x, three))
    assert (compiled(x, three).tolist(), compiled(x, five).tolist()) == ([9, 18, 27], [10, 15, 20])


def test_what_a_branch_assumes_of_a_mask_holds_only_there():
    def program(x, mask):
        return torch.cond(mask.all(), lambda: (x[mask] + x).sum(), lambda: (x[mask] * x[mask]).sum(), ())

    x, full, part = on_device([torch.tensor([1.0, 2.0, 3.0]), torch.ones(3) > 0, torch.arange(3) > 0])
    compiled = stepwell.compile(program, (x, full))
    assert (compiled(x, full), compiled(x, part)) == (12, 13)


def test_a_quotient_may_be_divided_by_a_negative_number():
    def program(x):
        return x.sum() * 0 - (x.size(0) // 2 // -2)

    shapes, (example, five) = ({0: torch.export.Dim.AUTO},), on_device([torch.ones(8), torch.ones(5)])
    assert stepwell.compile(program, (example,), dynamic_shapes=shapes)(five) == 1

    module = torch.nn.Module()
    module.forward = program
    exported = stepwell.compile(torch.export.export(module, (example,), dynamic_shapes=shapes))
    assert exported(example) == 2
    with pytest.raises(stepwell.StepwellError, match="joined two divisions"):
        exported(five)


def test_rounding_a_size_to_tens_is_refused():
    with pytest.raises(stepwell.StepwellError, match="round with //"):
        stepwell.compile(
            lambda x: x + round(x.size(0), -1), (torch.ones(7),), dynamic_shapes=({0: torch.export.Dim.AUTO},)
        )
