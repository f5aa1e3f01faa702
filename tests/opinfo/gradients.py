"""Holds the gradients of an OpInfo sample under `torch.compile(backend="stepwell")` to eager's."""

from unittest.mock import patch

import torch
from stepwell import torch_backend


def gradients_of(function, tensors, dtype=None):
    """The results that have a gradient, and then the inputs' gradients for fixed random ones of those."""
    inputs = [x.detach().to(dtype or x.dtype).requires_grad_() if x.requires_grad else x.clone() for x in tensors]
    torch.manual_seed(0)
    with torch.enable_grad():
        results = [x for x in function(*inputs) if getattr(x, "requires_grad", False)]
    weights = torch.Generator().manual_seed(0)
    given = [(torch.randint(-8, 9, x.shape, generator=weights) / 4).to(x) for x in results]
    wanted = [x for x in inputs if x.requires_grad]
    return [*map(torch.detach, results), *torch.autograd.grad(results, wanted, given, materialize_grads=True)]


def run_three_ways(sample, settings):
    """Our values, eager's and those in f64, and the fallbacks. None if PyTorch cannot differentiate or trace it."""

    def function(*tensors):
        return sample.call(iter(tensors))

    def through(backend, **options):
        torch.compiler.reset()
        compiled = torch.compile(function, backend=backend, dynamic=settings.dynamic, **options)
        return gradients_of(compiled, sample.tensors)

    def compile_program(*arguments, **options):
        executables.append(original(*arguments, **options))
        return executables[-1]

    def is_near(values):
        return all(torch.allclose(a, b.to(a), 1e-2, 1e-2, equal_nan=True) for a, b in zip(eager, values, strict=True))

    def pytorch_agrees():
        try:
            return is_near(through("aot_eager_decomp_partition"))
        except Exception:
            return False

    executables, original = [], torch_backend.compile_program
    try:
        eager = gradients_of(function, sample.tensors)
    except Exception:
        return None
    try:
        exact = gradients_of(function, sample.tensors, torch.float64)
        exact = exact if is_near(exact) else eager  # as where it draws random numbers
    except Exception:
        exact = eager
    try:
        with patch.object(torch_backend, "compile_program", compile_program):
            numerics = "eager" if "dropout" in sample.op.name else "fused"  # which draws other masks
            actual = through("stepwell", options={"engine": settings.engine, "numerics": numerics})
    except Exception:
        if pytorch_agrees():
            raise
        return None
    if not executables or not (is_near(actual) or pytorch_agrees()):
        return None
    return actual, eager, exact, [name for each in executables for name in each.report.fallbacks]
