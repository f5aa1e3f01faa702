"""`stepwell explain`: its facts, its tables, and its page in a browser."""

import json
import os
import shutil
from pathlib import Path

import pytest
import stepwell
import torch

PROGRAMS = """import torch

def scores(table, rows, x):
    picked = table[rows] * x
    total = picked.sum(0)
    shifted = (x - total).exp()
    return torch.linalg.matrix_exp(shifted[:8, :8]) @ shifted[:8]

def program():
    return scores, (torch.randn(1000, 64), torch.randint(1000, (300,)), torch.randn(300, 64))

def crossed():
    return lambda x: x.cumsum(1).cumsum(0), (torch.randn(20, 30),)

def branched():
    return lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), (torch.ones(3),)

def large():
    return lambda x, y: (x + y).relu(), (torch.randn(2**24), torch.randn(2**24))

def dynamic():
    return lambda x: x.cumsum(0), (torch.randn(100),), ({0: torch.export.Dim("n")},)

def unlocated():
    return torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Softmax(0)), (torch.randn(4, 8),)

def gpt2():
    import transformers
    class Model(transformers.GPT2Model):
        def forward(self, ids):
            return super().forward(ids).last_hidden_state
    sizes = dict(n_layer=2, n_embd=32, n_head=2, vocab_size=64, use_cache=False)
    return Model(transformers.GPT2Config(**sizes)).eval(), (torch.randint(64, (2, 16)),)
"""
MARKUP = "</script><img src=x onerror=document.title=1>[bold red]{{script}}"


@pytest.fixture(autouse=True)
def _programs(cli):
    Path("p.py").write_text(PROGRAMS)


def facts_of(cli, *arguments):
    return json.loads(cli("explain", *arguments, "--json"))


def lines_of(sources):
    return [int(source.rpartition(":")[2]) for source in sources]


def test_the_facts_of_a_program(cli):
    facts = facts_of(cli, "p.py:program")
    first = facts["kernels"][0]
    assert first["ops"] == [
        f"aten.{name}" for name in ("index.Tensor", "mul.Tensor", "sum.dim_IntList", "sub.Tensor", "exp.default")
    ]
    assert lines_of(first["sources"]) == [4, 5, 6] and (first["backend"], first["launches"]) == ("triton", 1)
    assert first["bytes_read"] == 2 * 300 * 64 * 4 + 300 * 8  # only the rows of the table that it picks
    assert first["strategy"] in first["remarks"][0] and f"def {first['name']}(" in first["code"]
    (fallback,), (library,) = facts["fallbacks"], facts["library_calls"]
    assert (fallback["op"], fallback["reason"]) == ("aten.linalg_matrix_exp.default", "it has no lowering")
    assert library["op"] == "aten.mm.default" and lines_of([library["source"], fallback["source"]]) == [7, 7]
    kinds = [step["kind"] for step in facts["steps"]]
    assert kinds.index("fallback") in facts["steps"][-1]["needs"] and {"import", "fuse", "emit"} <= set(
        facts["seconds"]
    )


def test_a_refused_fusion_has_its_reason(cli):
    (refusal,) = facts_of(cli, "p.py:crossed")["unfused"]
    assert "cumsum is stored and read back: its user" in refusal["reason"] and lines_of([refusal["source"]]) == [13]


def test_control_flow_is_no_library_call(cli):
    facts = facts_of(cli, "p.py:branched")
    assert "control" in [step["kind"] for step in facts["steps"]] and facts["library_calls"] == []


def test_bytes_and_operations_of_a_map_and_on_a_gpu_its_time(cli):
    facts = facts_of(cli, "p.py:large")
    (kernel,) = facts["kernels"]
    assert [kernel[key] for key in ("bytes_read", "bytes_written", "operations")] == [2**27, 2**26, 2**25]
    if torch.cuda.is_available():
        assert kernel["time_ms"] > 0 and kernel["floor_ms"] > 0 and "µs" in cli("explain", "p.py:large")
    else:
        assert facts["timed_on"] is kernel["time_ms"] is None


def test_the_kernels_are_those_that_compile_makes(cli):
    compiled = stepwell.compile(
        lambda x: x.cumsum(0), (torch.randn(100),), dynamic_shapes=({0: torch.export.Dim("n")},)
    )
    kernels = facts_of(cli, "p.py:dynamic", "--device", "cpu")["kernels"]
    assert [kernel["code"] for kernel in kernels] == [kernel.source for kernel in compiled.report.kernels]
    assert len(kernels) > 1 and sum(kernel["launches"] for kernel in kernels) == 1


def test_any_level_and_an_artifact_are_explained(cli):
    cli("compile", "p.py:unlocated", "-o", "artifact", "--dump-ir", "dump")
    names = [kernel["name"] for kernel in facts_of(cli, "p.py:unlocated")["kernels"]]
    for program in ("artifact", *(next(Path("dump").glob(f"*-{name}.mlir")) for name in ("fuse", "plan-memory"))):
        assert [kernel["name"] for kernel in facts_of(cli, program, "--html", "page.html")["kernels"]] == names
    assert "<op>" not in cli("explain", "p.py:unlocated") + cli("explain", "p.py:unlocated", "--json")


def marked_up_program(cli):
    """Its file's name, a line of its source, a kernel's name and a string in its IR look like markup."""
    Path("a<b>.py").write_text(f"# {MARKUP}\n")
    Path("secret.txt").write_text("not for the page\n")
    text = cli("opt", "p.py:program", "--stop-after", "outline").replace("@reduce_", '@"<i>[red]\\1B[2J')
    lines = [line.replace("(", '"(', 1) if '@"<i>' in line else line for line in text.splitlines()]
    text = (
        "\n".join(lines)
        .replace(f'{Path.cwd()}/p.py":4', 'a<b>.py":1')
        .replace(f'{Path.cwd()}/p.py":5', 'secret.txt":1')
    )
    Path("<u>.mlir").write_text(text.replace("func.return", f'host.guard(true, message="{MARKUP}")\n func.return'))
    return "<u>.mlir"


def test_names_stay_text_in_the_terminal(cli):
    out = cli("explain", marked_up_program(cli))
    assert "<i>[red]\\x1b[2J" in out and "\x1b" not in out
    assert all(title in out for title in ("Kernels", "Fallbacks", "Library calls", "Time by pass"))


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def open_page(cli, browser):
    """Fails on any error in the page, and on any request but that for the page itself."""
    page, events = browser.new_page(viewport={"width": 1500, "height": 900}), []
    for event in ("console", "pageerror", "request"):
        page.on(event, lambda happened: events.append(happened))

    def open_(program):
        cli("explain", program, "--html", "page.html")
        page.goto(Path("page.html").resolve().as_uri())
        return page

    yield open_
    assert len(events) == 1, events
    page.close()


def lit(page, pane, kind="lit"):
    return "\n".join(page.locator(f"#{pane} .{kind}").all_text_contents())


def test_a_click_lights_up_the_counterparts_of_a_line_of_gpt2(open_page):
    page = open_page("p.py:gpt2")
    page.select_option("#source select", label="transformers/activations.py")
    page.locator("#source .linked", has_text="tanh").click()
    assert lit(page, "ir").count("aten.tanh") == 2 and "layer_norm" not in lit(page, "ir")
    assert "libdevice.tanh" in lit(page, "code") and page.locator("#graph .step.lit").count() == 2

    page.locator("#ir .linked", has_text="aten.tanh").last.click()  # the second layer, which shares the first's kernel
    assert lit(page, "ir").count("\n") == 0 and page.locator("#graph .step.lit").count() == 1
    assert "tanh" in lit(page, "source") and "libdevice.tanh" in lit(page, "code", "near")

    page.locator("#code .linked", has_text="libdevice.tanh").click()
    page.select_option("#ir select", label="tile")
    assert "scalar.tanh" in lit(page, "ir") and "!kernel.tile" in lit(page, "ir")

    page.locator("#graph .step.library", has_text="addmm").last.click()
    assert "addmm" in lit(page, "source") and '"aten.addmm.default"' in lit(page, "code")
    assert page.locator("#code .lit").first.bounding_box()["y"] < 600  # scrolled into view

    page.check("#diff")
    assert "prim.kernel" in lit(page, "ir", "removed") and "kernel.func" in lit(page, "ir", "added")
    page.select_option("#ir select", label="plan-memory")
    assert {line.split("(")[0].strip() for line in lit(page, "ir", "added").splitlines()} == {"host.free"}
    assert lit(page, "ir", "removed") == ""

    page.get_by_role("tab", name="Not fused").click()
    page.locator("#table tr.linked", has_text="add is stored").first.click()
    assert "residual" in lit(page, "source")


def test_names_stay_text_in_the_page(cli, open_page):
    page = open_page(marked_up_program(cli))
    assert page.title().startswith("<u>.mlir") and page.locator("img, i, u, b").count() == 0
    page.select_option("#source select", label="a<b>.py")
    assert MARKUP in page.inner_text("#source") and MARKUP in page.inner_text("#ir")
    assert "<i>[red]" in page.text_content("#graph") and "<i>[red]" in page.inner_text("#table")
    assert "not for the page" not in Path("page.html").read_text()


def test_a_program_without_source_lines_still_links_its_levels(open_page):
    page = open_page("p.py:unlocated")
    page.locator("#ir .linked", has_text="aten.softmax").click()
    assert "exp2" in lit(page, "code") and "no source lines" in page.inner_text("#source")
