"""Editing the pipeline, passes from files and packages, and lowerings for ops of one's own."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest
import stepwell
import torch
from harness import DEVICE, check
from stepwell import StepwellError
from stepwell.dialects.text import parse_module
from stepwell.lowering.importer.custom_ops import LOWERINGS
from stepwell.lowering.pipeline import DEFAULT_PIPELINE, PASSES
from torch.export import Dim
from xdsl.passes import ModulePass

MATVEC = Path(__file__).resolve().parents[1] / "examples/fuse_matvec.py"
PLUGIN = '''
from dataclasses import dataclass
from xdsl.passes import ModulePass

@dataclass(frozen=True)
class Greet(ModulePass):
    """Says hello."""
    name = "greet"
    whom: str = "world"
    def apply(self, ctx, op):
        print("hello", self.whom)

class Crash(ModulePass):
    name = "crash"
    def apply(self, ctx, op):
        if "cumsum" in str(op):
            return [][0]

def program():
    import torch
    return lambda x: (x * 2).cumsum(0).relu(), (torch.ones(8),)
'''


@pytest.fixture(autouse=True)
def _own_folder(cli, tmp_path, monkeypatch):
    Path("mine.py").write_text(PLUGIN)
    before = dict(LOWERINGS)
    yield
    LOWERINGS.clear()
    LOWERINGS.update(before)


@dataclass(frozen=True)
class Nothing(ModulePass):
    name = "nothing"

    def apply(self, ctx, op):
        pass


def test_edits_give_new_pipelines_and_leave_the_default():
    default = stepwell.default_pipeline()
    edited = default.remove("simplify").insert_before("fuse", Nothing()).insert_after("fuse", "simplify,simplify")
    edited = edited.replace("pin-roundings", "pin-roundings{everywhere=true}").stop_after("outline")
    assert "pin-roundings{everywhere=true}," in str(edited) and "nothing,fuse,simplify,simplify,elide" in str(edited)
    assert str(edited).endswith("outline") and "simplify," not in str(edited.stop_before("fuse"))
    assert str(default) == DEFAULT_PIPELINE
    compiled = check(lambda x: x.cumsum(0), torch.randn(9), pipeline=edited)
    assert {"nothing", "tile"} <= set(compiled.report.timings) and "plan-memory" not in compiled.report.timings


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda passes: passes.remove("fusion"), "no pass 'fusion' in this pipeline; it has: decompose"),
        (lambda passes: passes.insert_after("fuse", Nothing), r"write Nothing\(\)"),
        (lambda passes: passes.insert_after("fuse", print), "a pipeline is a string"),
    ],
)
def test_a_bad_edit_says_what_is_wrong(edit, message):
    with pytest.raises(StepwellError, match=message):
        edit(stepwell.default_pipeline())


def test_the_example_pass_makes_three_steps_one(cli):
    program, flags = f"{MATVEC}:program", ("--load", MATVEC, "--insert-before", "decompose=fuse-matvec")
    kinds = [[step["kind"] for step in json.loads(cli("explain", program, "--json", *f))["steps"]] for f in ((), flags)]
    assert kinds == [["kernel", "library", "kernel"], ["kernel"]]
    assert "verified" in cli("run", program, "--verify", *flags)
    text = MATVEC.read_text()
    assert text[text.index("import torch") : text.index("def program")].strip().count("\n") < 29


def test_flags_edit_the_pipeline_in_their_order(cli):
    edits = ["--insert-after", 'fuse=greet{whom="first"}', "--insert-after", "greet=greet", "--remove", "simplify"]
    out = cli("run", "mine.py:program", "--load", "mine.py", *edits, "--dump-ir", "dump")
    assert out.startswith("hello first\nhello world\n")
    names = [file.stem[3:] for file in sorted(Path("dump").glob("*.mlir"))]
    assert names[names.index("fuse") :][:3] == ["fuse", "greet", "greet"] and "simplify" not in names

    Path("dump/05-mine.mlir").write_text(next(Path("dump").glob("*greet.mlir")).read_text())
    cli("run", "mine.py:program", "--dump-ir", "dump")
    assert not list(Path("dump").glob("*greet*")) and Path("dump/05-mine.mlir").exists()


def test_opt_stops_before_or_after_a_pass(cli):
    assert "prim.fusion" not in (before := cli("opt", "mine.py:program", "--stop-before", "fuse"))
    assert "prim.scan" in before
    assert "prim.fusion" in cli("opt", "mine.py:program", "--stop-after", "fuse")


def test_the_list_of_passes_has_options_and_loaded_passes(cli):
    listed = cli("opt", "--list-passes", "--load", "mine.py")
    assert 'greet\n    Says hello.\n      whom: str = "world"\n' in listed
    assert "      everywhere: bool = false\n" in listed


def test_an_installed_package_offers_passes(cli, tmp_path, monkeypatch):
    (tmp_path / "site/offer-1.dist-info").mkdir(parents=True)
    (tmp_path / "site/offered.py").write_text(PLUGIN)
    (tmp_path / "site/offer-1.dist-info/METADATA").write_text("Name: offer\nVersion: 1\n")
    entries = "greet = offered:Greet\nbroken = absent:Pass\nmisnamed = offered:Greet\nfuse = offered:Greet"
    (tmp_path / "site/offer-1.dist-info/entry_points.txt").write_text(f"[stepwell.passes]\n{entries}\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert cli("opt", "mine.py:program", "-p", "greet,decompose,fuse").count("hello") == 1
    assert "greet" in str(stepwell.default_pipeline().insert_after("fuse", "greet"))
    assert "cannot load the pass 'broken'" in cli("opt", "--list-passes")
    assert "whose name is 'misnamed'" in cli("opt", "mine.py:program", "-p", "misnamed", fails=True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--load absent.py", "absent.py: there is no such file"),
        ("--load bad.py", "bad.py:1: NameError"),
        ("--load twin.py", "a pass 'fuse' already"),
        ("--insert-after fuse", "write it as PASS=PASSES"),
        ("--insert-after fuse=greet", "unknown pass 'greet'"),
        ("--replace fusion=simplify", "no pass 'fusion'"),
        ("--remove fuse", "needed to reach kernels"),
        ("--load mine.py --insert-after fuse=greet{who=1}", "its options are: whom"),
    ],
)
def test_a_mistaken_flag_gets_one_line(cli, flags, cause):
    Path("bad.py").write_text("undefined")
    Path("twin.py").write_text(PLUGIN.replace('"greet"', '"fuse"'))
    (line,) = cli("run", "mine.py:program", *flags.split(), fails=True).splitlines()
    assert cause in line


def test_a_crash_saves_a_reproducer_that_bisect_reduces(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path / "a cache"))
    with pytest.raises(IndexError) as caught:
        cli("run", "mine.py:program", "--load", "mine.py", "--insert-before", "decompose=crash")
    _, *command = shlex.split(caught.value.__notes__[0].splitlines()[-1])
    out = cli(*command, fails=True)
    assert "the pass 'crash' fails" in out and "IndexError" in out and "3 ops to 1" in out


def test_a_crash_in_python_saves_one_too(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(PASSES["fuse"], "apply", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        stepwell.compile(torch.nn.LayerNorm(4).to(DEVICE), (torch.ones(4, device=DEVICE),), numerics="eager")
    _, *command = shlex.split(caught.value.__notes__[0].splitlines()[-1])
    out = cli(*command, "--no-reduce", fails=True)
    assert "the pass 'fuse' fails" in out and "the weights are random" in out


@torch.library.custom_op("scripting::gate", mutates_args=[])
def gate(x: torch.Tensor, y: torch.Tensor, slope: float = 2.0, *, shift: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.empty_like(x).copy_(y * torch.sigmoid(x * slope) + shift), x.clone()


@torch.library.custom_op("scripting::decay", mutates_args=["state"])
def decay(state: torch.Tensor, count: int) -> None:
    state.div_(count)


gate.register_fake(lambda x, y, slope=2.0, *, shift=1: (torch.empty_like(x), torch.empty_like(x)))


def plain_gate(x, y, slope, *, shift):
    return (y * torch.sigmoid(x * slope) + shift).contiguous(), x


@pytest.mark.parametrize("op", [gate, "scripting::gate", torch.ops.scripting.gate, torch.ops.scripting.gate.default])
def test_a_registered_lowering_fuses(op):
    stepwell.register_lowering(op)(plain_gate)
    check(lambda x: gate(x.exp(), x)[0].sum(1), torch.randn(4, 8), kernels=1)


def test_a_lowerings_results_are_fresh_and_laid_out_as_the_ops():
    stepwell.register_lowering(gate)(plain_gate)
    check(lambda x: (gate(x, x, 0.5, shift=3), gate(y=x, x=x.t().contiguous().t())), torch.randn(4, 8).t())


def test_a_lowering_may_mutate_and_take_sizes():
    @stepwell.register_lowering(decay)
    def _(state, count):
        state.div_(count)

    def program(x):
        decay(x[0], x.shape[1])
        return x + 1

    check(program, torch.randn(2, 5), dynamic_shapes=({1: Dim.DYNAMIC},), also=[(torch.randn(2, 9),)])


def test_what_a_lowering_assumes_of_sizes_is_guarded():
    stepwell.register_lowering(gate)(lambda x, *rest, shift: plain_gate(x, *rest, shift=shift if x.shape[0] < 8 else 0))
    compiled = check(lambda x: gate(x, x), torch.randn(5), dynamic_shapes=({0: Dim.DYNAMIC},), also=[(torch.randn(7),)])
    with pytest.raises(StepwellError, match=r"lowering of scripting.gate.default was traced for sizes"):
        compiled(torch.randn(8, device=DEVICE))
    stepwell.register_lowering(gate)(lambda x, *rest, shift: plain_gate(x, *rest, shift=len(x)))
    with pytest.raises(StepwellError, match="fixes a dynamic size"):
        stepwell.compile(lambda x: gate(x, x), (torch.randn(5),), dynamic_shapes=({0: Dim.DYNAMIC},))


def test_a_lowering_may_decline_or_call_its_op():
    stepwell.register_lowering(gate)(lambda x, y, slope, shift: NotImplemented if shift else gate(x, y, slope, shift=0))
    check(lambda x: (gate(x, x), gate(x, x, shift=0)), torch.randn(3), fallbacks=["scripting.gate.default"])


def test_a_lowering_can_stand_for_a_fallback_in_a_saved_export(tmp_path):
    class Median(torch.nn.Module):
        def forward(self, x):
            return x.median() + 1

    x = torch.tensor([3.0, 9.0, 1.0], device=DEVICE)
    torch.export.save(torch.export.export(Median(), (x,)), tmp_path / "median.pt2")
    stepwell.register_lowering(torch.ops.aten.median.default)(lambda x: x.sum() - x.max() - x.min())
    text = str(stepwell.import_program(tmp_path / "median.pt2"))
    LOWERINGS.clear()  # the text holds it now
    assert stepwell.compile(parse_module(text), strict=True)(x) == 4


def test_verify_holds_a_lowering_to_its_op(cli):
    lines = "import stepwell, torch", "stepwell.register_lowering('aten::cumsum')(lambda x, dim, dtype: x)"
    Path("wrong.py").write_text("\n".join(lines))
    assert "WRONG" in cli("run", "mine.py:program", "--verify", "--load", "wrong.py", fails=True)


@pytest.mark.parametrize(
    ("lowering", "message"),
    [
        (lambda x, *_, **__: x, "gives 1 results, and the op 2"),
        (lambda x, *_, **__: (x, x.double()), r"gives float64\[3\] on \w+, and the op float32\[3\]"),
        (lambda x, *_, **__: (x, x[1:]), r"gives float32\[2\]"),
        (lambda x: x, "unexpected keyword|positional argument"),
        (lambda x, *_, **__: x.absent, "absent"),
    ],
)
def test_a_bad_lowering_is_refused_with_a_line(lowering, message):
    stepwell.register_lowering(gate)(lowering)
    with pytest.raises(StepwellError, match=rf"test_scripting.py:\d+: the lowering of scripting.gate.*({message})"):
        stepwell.compile(lambda x: gate(x, x), (torch.ones(3),))


@pytest.mark.parametrize("op", [torch.sin, "scripting::absent", "gate", torch.ops.aten.t.default])
def test_only_an_op_with_results_of_its_own_takes_a_lowering(op):
    with pytest.raises(StepwellError, match=r"takes an op|view of one"):
        stepwell.register_lowering(op)


def test_a_lowering_gets_a_default_dtype_as_one():
    @torch.library.custom_op("stepwell_tests::doubled_as", mutates_args=[])
    def doubled_as(x: torch.Tensor, dtype: torch.dtype = torch.float64) -> torch.Tensor:
        return x.to(dtype) * 2

    doubled_as.register_fake(lambda x, dtype=torch.float64: torch.empty_like(x, dtype=dtype))
    stepwell.register_lowering(doubled_as)(lambda x, dtype: x.to(dtype) * 2)
    check(lambda x: doubled_as(x), torch.randn(3), kernels=1)
