"""Runs the `.mlir` files under filecheck/.

A file's first line is `// PIPELINE: passes`. Its cases are separated by `// -----`. Each is parsed and run through the
passes, and then either its text must match its `CHECK` lines and parse back unchanged, or it must fail with the
message on its `// ERROR:` line.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import stepwell
from stepwell.dialects.text import parse_module, print_module, verify

ROOT = Path(__file__).with_name("filecheck")


def cases():
    for path in sorted(ROOT.rglob("*.mlir")):
        text = path.read_text(encoding="utf-8")
        pipeline = re.match(r"// PIPELINE:(.*)", text)[1].strip()
        for number, case in enumerate(text.split("// -----\n")):
            yield pytest.param(pipeline, case, id=f"{path.relative_to(ROOT)}-{number}")


def lower(pipeline, text):
    module = stepwell.run_passes(parse_module(text), pipeline)
    verify(module)
    return print_module(module)


@pytest.mark.parametrize(("pipeline", "text"), list(cases()))
def test_case(pipeline, text, tmp_path):
    if error := re.search(r"// ERROR: (.*)", text):
        with pytest.raises(stepwell.StepwellError, match=re.escape(error[1])):
            lower(pipeline, text)
        return
    printed = lower(pipeline, text)
    assert print_module(parse_module(printed)) == printed
    (checks := tmp_path / "checks.mlir").write_text(text, encoding="utf-8")
    result = subprocess.run([sys.executable, "-m", "filecheck", checks], input=printed, text=True, capture_output=True)
    assert result.returncode == 0, f"{result.stdout}{result.stderr}\n{printed}"
