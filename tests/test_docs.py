"""The manual's examples run, and its reference pages leave nothing out."""

import inspect
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import reference
import stepwell
import torch
from stepwell.dialects import aten, host, kernel, prim
from stepwell.dialects.text import parse_module
from stepwell.lowering.pipeline import PASSES
from stepwell.tools.cli import main

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks_of(page, language):
    """Each fenced block, padded so that its lines have the numbers that they have in the page."""
    text = text_of(page)
    matches = re.finditer(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in matches]


def pages_with(language):
    return [page for page in PAGES if blocks_of(page, language)]


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}  # shared, since a block builds on those before it
    for block in blocks_of(page, "python"):
        exec(compile(block, ROOT / page, "exec"), namespace)
        if "except stepwell.StepwellError" in block:
            assert_raises_without_its_handler(block, namespace)


def assert_raises_without_its_handler(block, namespace):
    """An example of an error would also pass if nothing were raised."""
    with pytest.raises(stepwell.StepwellError):
        exec(block.replace("except stepwell.StepwellError", "except ()"), namespace)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the pages show a machine without a GPU")
@pytest.mark.parametrize("page", ["docs/tutorial.md", "docs/explain.md", "docs/bisect.md", "docs/extending.md"])
def test_commands_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    """The lines shown must come in that order, among others. `...` stands for any text."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    for session in "".join(blocks_of(page, "console")).split("\n$ ")[1:]:
        command, *shown = session.splitlines()
        if command.startswith("stepwell "):
            status = main([str(next(Path().glob(word))) if "*" in word else word for word in shlex.split(command)[1:]])
            printed = "".join(capsys.readouterr())
            assert bool(status) == ("FAULT" in session or "stepwell: error" in session), printed
        else:
            printed = subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout
        lines = (" ".join(line.split()) for line in re.sub(r" loc\(.*", "", printed).splitlines())
        for expected in filter(None, (" ".join(line.split()) for line in shown if line.strip() != "...")):
            pattern = ".*".join(map(re.escape, expected.split("...")))
            assert any(re.fullmatch(pattern, line) for line in lines), f"$ {command}\n{printed}\nlacks: {expected}"


def test_the_reference_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.render(), "run: python tests/reference.py"


@pytest.mark.parametrize("page", pages_with("mlir"))
def test_ir_examples_parse_and_compile(page):
    programs = [block for block in blocks_of(page, "mlir") if "func.func @main" in block]
    assert programs
    for program in programs:
        assert stepwell.compile(parse_module(program, page), strict=True).report.kernels


def test_every_op_is_described():
    names = [op.name for dialect in (aten.ATEN, prim.PRIM, kernel.KERNEL, host.HOST) for op in dialect.operations]
    assert [name for name in names if not re.search(rf"`{name}\b", text_of("docs/ir.md"))] == []


def test_every_pass_is_described_in_order():
    assert re.findall(r"^\| \[?`([a-z-]+)`\S* \|(?: yes)? \|", text_of("docs/passes.md"), re.MULTILINE) == list(PASSES)


def test_every_public_name_and_option_is_described():
    names = [*stepwell.__all__, *inspect.signature(stepwell.compile).parameters]
    assert [name for name in names if f"`{name}`" not in text_of("docs/python.md")] == []
