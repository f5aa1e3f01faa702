"""Options that meet a pipeline or a level of IR that the user chose."""

import pytest
import stepwell
import torch
from harness import ENGINES, on_device
from stepwell import StepwellError


def there_and_back(x):
    return x + 256 - 256


@pytest.mark.parametrize("pipeline", ["simplify,elide-roundings", "pin-roundings,elide-roundings", "fuse"])
def test_eager_numerics_hold_with_any_pipeline(pipeline):
    (x,) = on_device([torch.rand(50).bfloat16()])
    compiled = stepwell.compile(there_and_back, (x,), pipeline=pipeline, numerics="eager", engine=ENGINES[-1])
    assert torch.equal(compiled(x), there_and_back(x))


@pytest.mark.parametrize("passes", ["decompose,fuse", "decompose,fuse,outline"])
def test_eager_numerics_are_refused_once_fused(passes):
    module = stepwell.run_passes(stepwell.import_program(there_and_back, torch.ones(3).bfloat16()), passes)
    with pytest.raises(StepwellError, match="fused already"):
        stepwell.compile(module, numerics="eager")
