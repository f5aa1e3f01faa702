"""The cache of whole programs, its bound, and the display of progress."""

import io
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import stepwell
import torch
from harness import forcing, on_device
from stepwell import StepwellError, program_cache
from stepwell.runtime import cache, progress
from stepwell.runtime.parallel import build_each
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("private_cache")


def chain(x, step=0.5):
    return (x * step).sin().cumsum(0) @ x


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    monkeypatch.setattr(program_cache, "_FEWEST_CALLS", 1)


def was_cached(function=chain, x=None, **options):
    (x,) = on_device([torch.randn(8, 8) if x is None else x])
    return "fuse" not in stepwell.compile(function, (x,), **options).report.timings


def test_a_cached_program_is_the_same_and_can_be_saved(tmp_path):
    (x,) = on_device([torch.randn(8, 8)])
    first, second = (stepwell.compile(chain, (x,)) for _ in range(2))
    assert "fuse" in first.report.timings and "fuse" not in second.report.timings
    assert (second.report.kernels, second.report.remarks) == (first.report.kernels, first.report.remarks)
    assert second.compiled.host_source == first.compiled.host_source
    assert_close(second(x), chain(x))
    second.save(tmp_path / "saved")
    assert (tmp_path / "saved/program.mlir").read_text() == first.compiled.final.text


def test_all_that_affects_the_code_is_in_the_key(monkeypatch):
    assert not was_cached() and was_cached(engine="kernel")
    for options in ({"numerics": "eager"}, {"deterministic": True}, {"pipeline": "fuse"}, {"scatter": "sort"}):
        assert not was_cached(**options) and was_cached(**options)
    assert not any(was_cached(x=x) for x in (torch.randn(9, 9), torch.randn(8, 8).t(), torch.randn(8, 8).double()))
    assert not any(was_cached(lambda x, step=step: chain(x, step)) for step in (0.0, -0.0, 0.5000001))
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert not was_cached()
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    monkeypatch.setattr(program_cache, "_SOURCE", "another release")
    assert not was_cached()


def test_what_no_key_can_hold_is_not_cached():
    def histogram(x):
        return torch.zeros(4, device=x.device).index_add(0, x.long(), x)

    for _ in range(2):
        assert not was_cached(pipeline=forcing("loop", (1, 32)))
        assert not was_cached(histogram, torch.ones(1 << 17))


def test_a_cached_fallback_is_still_refused_when_strict():
    assert not was_cached(torch.linalg.matrix_exp)
    with pytest.raises(StepwellError, match="no lowering"):
        was_cached(torch.linalg.matrix_exp, strict=True)


def test_a_damaged_entry_is_made_again():
    was_cached()
    (entry,) = (cache.cache_folder() / "programs").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert not was_cached() and was_cached()


def test_the_least_recently_used_entries_go(monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_MEGABYTES", "1")
    folder, long_ago = cache.cache_folder(), time.time() - 10_000
    paths = [folder / ("programs", f"kernels/{count}")[count % 2] / f"{count}" for count in range(60)]
    for count, path in enumerate(paths):
        cache.write_entry(path, bytes(50_000))
        os.utime(path, (long_ago + count, long_ago + count))
        os.utime(paths[0], (long_ago + count + 0.5, long_ago))  # as a read does
        assert sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) <= 1.05 * 2**20
    kept = [count for count, path in enumerate(paths) if path.exists()]
    assert kept == [0, *range(kept[1], 60)] and len(kept) > 15
    monkeypatch.setenv("STEPWELL_CACHE_MEGABYTES", "lots")
    with pytest.raises(StepwellError, match="whole number"):
        cache.write_entry(paths[0], b"")


def test_writers_may_race_and_spare_what_is_in_use(monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_MEGABYTES", "0")

    def write_and_read(count):
        path = cache.cache_folder() / f"kernels/{count % 3}/kernel.cubin"
        cache.write_entry(path, bytes([count]) * 9999)
        return len(content := path.read_bytes()), len(set(content))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(100))) == {(9999, 1)}


@pytest.mark.parametrize(("is_terminal", "seconds"), [(True, 0.4), (True, 0), (False, 0.4)])
def test_progress_shows_only_for_long_work_on_a_terminal(monkeypatch, is_terminal, seconds):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0.2 if seconds else 60)
    with progress.progress("lowering", 5):
        build_each(time.sleep, [0, seconds])
    shown = screen.getvalue()
    assert ("building kernels" in shown and "1/2" in shown) if is_terminal and seconds else not shown
