"""Which strategy a scatter gets, from which facts, and the options of `partition-scatter`."""

import pytest
import stepwell
import torch
from harness import DEVICE, check
from sass import spilled_bytes
from stepwell.dialects import host, prim
from stepwell.dialects.text import parse_module, print_module
from stepwell.ir.remarks import collect_remarks
from stepwell.ir.symbolic import evaluate
from stepwell.ir.types import shape_of
from stepwell.profile_scatters import profile_of
from stepwell.runtime import host_support
from stepwell.runtime.cutedsl import cutedsl_version
from torch.export import Dim

COUNT = 2**18


def accumulate(x, index, values):
    return x.index_add(0, index, values)


def inputs_for(rows, index, width=128):
    row = torch.ones(1, width, device=DEVICE)
    return torch.zeros(rows, width, device=DEVICE), index.to(DEVICE), row.expand(len(index), width)


def strategy_of(compiled):
    (message,) = (item.message for item in compiled.report.remarks if item.origin == "choose-scatter")
    return message.removeprefix("the strategy is ").partition(":")[0]


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (lambda: torch.randperm(COUNT), {"atomics"}),
        (lambda: torch.randint(300, (COUNT,)).sort().values, {"runs"}),
        (lambda: torch.randint(4, (COUNT,)), {"local_sort"}),
    ],
)
def test_the_choice_follows_the_example_indices(index, expected):
    assert strategy_of(stepwell.compile(accumulate, inputs_for(COUNT, index()))) in expected


@pytest.mark.parametrize(
    ("rows", "width", "is_sorted", "expected"), [(128, 16, False, "partition"), (4096, 4, True, "runs")]
)
def test_short_rows_get_the_strategy_that_was_timed_as_fastest(rows, width, is_sorted, expected):
    count, skewed = 2**25 // width, 1 / (1 + torch.randperm(rows))
    index = torch.arange(count) * rows // count if is_sorted else torch.multinomial(skewed, count, replacement=True)
    inputs = *inputs_for(rows, index, width)[:2], torch.empty(count, width, device=DEVICE)
    assert strategy_of(stepwell.compile(accumulate, inputs)) == expected


def test_sorted_messages_of_a_graph_spill_no_registers():
    def aggregate(x, source, target, weight):
        return torch.zeros_like(x).index_add(0, target, x[source] * weight[:, None])

    inputs = torch.empty(2**17, 64), *torch.zeros(2, 2**20, dtype=torch.int64), torch.empty(2**20)
    compiled = stepwell.compile(aggregate, inputs, deterministic=True)
    built = zip(compiled.report.kernels, compiled.build(90))
    assert [spilled_bytes(binary.cubin) for kernel, binary in built if kernel.strategy == "serial"] == [0]


def test_a_histogram_goes_to_shared_memory_only_where_cutedsl_may_be_used():
    inputs = inputs_for(64, torch.randint(64, (2**21,)), width=1)
    assert strategy_of(stepwell.compile(accumulate, inputs, backend="triton")) != "bins"
    assert (strategy_of(stepwell.compile(accumulate, inputs)) == "bins") == (cutedsl_version() is not None)


def test_without_examples_the_first_call_is_sampled_and_other_indices_stay_right():
    hot, spread = (inputs_for(2**16, torch.randint(rows, (2**16,)), width=32) for rows in (1, 2**16))
    compiled = stepwell.compile(stepwell.import_program(accumulate, spread))
    assert strategy_of(compiled) == "atomics"
    for inputs in (hot, spread):
        assert torch.equal(compiled(*inputs), accumulate(*inputs))
        assert strategy_of(compiled) == "runs"


def test_sampling_draws_no_random_numbers_and_changes_no_input():
    def program(x, index, values):
        index += 1
        return accumulate(x, index, values), accumulate(x, torch.randint_like(index, 4), values)

    inputs = inputs_for(4, torch.zeros(2**12, dtype=torch.int64))
    state = torch.get_rng_state()
    remarks = [item.message for item in stepwell.compile(program, inputs).report.remarks if "busiest" in item.message]
    assert torch.equal(torch.get_rng_state(), state) and not inputs[1].any()
    assert "100.0% in the busiest" in remarks[0] and "assumed" in remarks[-1]


def test_the_profile():
    profile = profile_of(torch.tensor([0, 0, 1, 5] * 1024), row_bytes=256)
    assert (profile.hottest, profile.crowded, profile.changes) == (0.5, 0.75, 0.75)
    assert profile.distinct == pytest.approx([3 / 256, 3 / 1024, 3 / 4096, 3 / 4096], rel=0.01)


class Graph(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("edges", torch.randint(9, (100,)))

    def forward(self, x, values):
        return accumulate(x, self.edges, values)


def test_a_constant_index_is_sorted_once_and_may_still_change():
    model, inputs = Graph(), (torch.zeros(9, 20), torch.randint(5, (100, 20)).float())
    compiled = check(model, *inputs, scatter="sort")
    assert "call_once(KEPT" in compiled.compiled.host_source
    model.edges.random_(9)
    inputs = [value.to(DEVICE) for value in inputs]
    assert torch.equal(compiled(*inputs), model(*inputs))


def test_a_call_that_runs_once_keeps_its_results():
    kept, call = {}, (None, "aten.sort.stable")
    first = host_support.call_once(kept, "order", DEVICE, *call, [torch.tensor([2, 1])], {"stable": True})
    again = host_support.call_once(kept, "order", DEVICE, *call, [torch.tensor([1, 2])], {"stable": True})
    assert first[1].tolist() == again[1].tolist() == [1, 0]


def partitioned(options="", rows=4, count=2**16, **arguments):
    """The shape of the scatter's target after the pass, and its remark."""
    module = stepwell.import_program(accumulate, inputs_for(rows, torch.zeros(count, dtype=torch.int64)), **arguments)
    module.body.block.insert_op_before(host.TargetOp.make(processors=132, memory=2**30), module.ops.first)
    remarks = []
    with collect_remarks(remarks):
        stepwell.run_passes(module, f"decompose,partition-scatter{{{options}}}")
    (scatter,) = (op for op in parse_module(print_module(module)).walk() if isinstance(op, prim.ScatterOp))
    return shape_of(scatter.target), remarks[-1].message


@pytest.mark.parametrize(
    ("options", "arguments", "copies", "said"),
    [
        ("partitions=16", {}, 16, "16 partitions, 32,768 of 107,374,182 bytes"),
        ("max_partitions=5", {}, 4, "65,536 writes of 512 bytes to 4 rows"),
        ("min_partitions=128", {}, 128, "µs instead of"),
        ("memory_budget=0.00002", {}, 8, "16,384 of 21,474 bytes"),
        ("memory_budget=0", {}, None, "2 copies would pass the budget of 0 bytes"),
        ("partitions=64", {"rows": 2**13}, None, "64 copies would pass the budget"),
        ("", {"count": 4095}, None, "fewer writes than min_index_size=4096"),
        ("min_index_size=100", {"count": 4095, "rows": 1}, "some", "partitions"),
        ("", {"rows": 2**15}, None, "and one takes"),
    ],
)
def test_the_options_of_partitioning(options, arguments, copies, said):
    shape, message = partitioned(options, **arguments)
    assert said in message
    assert len(shape) == (2 if copies is None else 3) and copies in (None, "some", shape[0])


def test_partitions_stay_in_the_budget_when_the_target_grows():
    (copies, rows, _), _ = partitioned("partitions=16", dynamic_shapes=({0: Dim("rows")}, None, None))
    assert [evaluate(copies, {str(rows): size}) for size in (4, 2**15, 2**20)] == [16, 6, 1]


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        ("partition-scatter{partitions=3}", "power of two"),
        ("partition-scatter{min_partitions=5 max_partitions=7}", "no power of two"),
        ("partition-scatter{memory_budget=10}", "from 0 to 1"),
        ("choose-scatter{strategy=fast}", "unknown scatter strategy 'fast'"),
    ],
)
def test_bad_options_are_named(pipeline, message):
    with pytest.raises(stepwell.StepwellError, match=message):
        stepwell.compile(accumulate, inputs_for(2, torch.tensor([0])), pipeline=pipeline)


@pytest.mark.parametrize("layer", ["GCNConv", "GATConv"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_graph_layers_compile_whole(layer):
    if not hasattr(torch.jit, "script"):
        pytest.skip("PyTorch Geometric 2.8 needs TorchScript, which this PyTorch lacks")
    layers = pytest.importorskip("torch_geometric.nn")
    model = getattr(layers, layer)(8, 16, **({"heads": 2} if layer == "GATConv" else {})).eval()
    check(
        model, torch.randn(30, 8), torch.randint(30, (2, 200)), also=[(torch.randn(30, 8), torch.randint(3, (2, 200)))]
    )


def test_the_choice_keeps_to_the_limits_of_partitioning():
    index = torch.randint(1000, (100_000,))
    index[::5] = 1
    inputs = torch.zeros(1000, 2), index, torch.ones(100_000, 2)

    def estimates(options):
        pipeline = stepwell.default_pipeline().replace("partition-scatter", f"partition-scatter{{{options}}}")
        compiled = stepwell.compile(lambda x, at, y: x.index_add(0, at, y), inputs, pipeline=pipeline, backend="triton")
        return next(remark.message for remark in compiled.report.remarks if remark.origin == "choose-scatter")

    assert "is partition" in estimates("") and "is local_sort" in estimates("max_partitions=2")
    assert "partition" not in estimates("memory_budget=0.0") and "sort" not in estimates("memory_budget=0.0")
