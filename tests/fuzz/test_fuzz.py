"""A few random programs, and proof that the fuzzer finds faults. `run.py` runs any number."""

import pytest
from fuzz import run
from fuzz.programs import Input, Program, generate
from fuzz.run import SetApart, failure_of, options_for, shrink
from harness import ENGINES
from stepwell.lowering import simplify
from stepwell.lowering.decompose.aliases import Alias
from stepwell.lowering.tile.indices import Indices


@pytest.mark.parametrize("seed", range(10))
def test_a_random_program_matches_eager(seed):
    program = generate(seed)
    error = failure_of(program, options_for(seed), thorough=seed % 10 == 0)
    if isinstance(error, SetApart):
        pytest.skip(str(error))
    assert error is None, f"{program}\n{error!r}"


@pytest.mark.parametrize("seed", [1, 2, 33, 163])  # the inputs of the last two overlap in the first call only
def test_a_random_program_matches_eager_under_torch_compile(seed):
    assert failure_of(generate(seed), options_for(seed) | {"torch_compile": True}) is None


@pytest.mark.parametrize(
    ("on_another_device", "reason"),
    [(lambda x: x + 2**-10, "not exact in eager"), (lambda x: x.bool(), "not implemented in eager")],
)
def test_a_program_that_a_gpu_computes_otherwise_in_eager_is_set_apart(on_another_device, reason, monkeypatch):
    program = Program((("x0", Input((3, 3), "float32", "dense", 4)),), (2,), (("v0", "x0 @ x0"), ("v1", "v0 * 2")), ())
    run.check_eager(program)
    monkeypatch.setattr(run, "on_device", lambda case: map(on_another_device, case))
    with pytest.raises(SetApart, match=reason):
        run.check_eager(program)


def lose_writes_to_parts(monkeypatch):
    write = Alias.write
    monkeypatch.setattr(Alias, "write", lambda self, *given: write(self, *given) if self.is_whole else None)


def take_one_for_the_identity_of_subtraction(monkeypatch):
    monkeypatch.setitem(simplify._RIGHT_IDENTITIES, "sub", 1)
    monkeypatch.setitem(simplify._INTEGER_IDENTITIES, "sub", 1)


def forget_the_masks_of_tails(monkeypatch):
    monkeypatch.setattr(Indices, "require", lambda *_: None)


@pytest.mark.parametrize(
    ("plant", "sign", "first"),
    [
        (lose_writes_to_parts, "].zero_()", 29),
        (take_one_for_the_identity_of_subtraction, " - 1", 484),
        (forget_the_masks_of_tails, "cumsum", 12),
    ],
)
def test_a_planted_fault_is_found_and_shrunk(plant, sign, first, monkeypatch):
    """`sign` and the `first` seed only save time, by skipping programs that cannot show the fault."""
    if plant is forget_the_masks_of_tails and "gpu" in ENGINES:
        pytest.skip("it would write out of bounds")
    plant(monkeypatch)
    for seed in range(first, first + 500):
        program, options = generate(seed), options_for(seed)
        error = failure_of(program, options) if sign in program.source else None
        if error is not None and not isinstance(error, SetApart):
            break
    else:
        pytest.fail("no program showed the fault")
    shrunk, _ = shrink(program, options, error)
    assert len(shrunk.steps) <= 3
    monkeypatch.undo()
    assert failure_of(shrunk, options) is None
