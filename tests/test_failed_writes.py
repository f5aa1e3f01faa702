"""A kill, Ctrl-C, a full disk or a cache that is damaged or read-only loses nothing and leaves nothing half-written."""

import errno
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest
import stepwell
import torch
from stepwell import StepwellError, whole_files
from stepwell.runtime import build
from stepwell.runtime.parallel import build_each
from stepwell.runtime.tuning import write_times
from stepwell.tensor_files import load_tensors, save_tensors
from stepwell.tools.results import write_json
from stepwell.whole_files import recover, replacing, write_whole

pytestmark = [pytest.mark.usefixtures("private_cache"), pytest.mark.filterwarnings("ignore:.*use of fork")]

PROGRAM = "import torch\ndef program():\n    return torch.nn.LayerNorm({0}), (torch.randn(2, {0}),)\n"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder="."):
    """Hidden files and empty folders count too."""
    paths = [path for path in Path(folder).rglob("*") if path.parts[0] != "cache"]
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in paths}


@contextmanager
def room_for(size):
    """No file can grow beyond it."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def is_stopped(action, number, at):
    """Runs `action` in a fork, which gets a signal just before its file operation for which `at` is true."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL, 130)
        return status != 0
    steps, status = count(), 1

    def watch(event, arguments):
        if event.startswith(("open", "os.", "fcntl.", "ctypes.dlsym")) and at(next(steps), event, arguments):
            signal.raise_signal(number)

    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.alarm(60)  # a fork can inherit a lock that another thread holds
        sys.addaudithook(watch)
        action()
        status = 0
    except KeyboardInterrupt:
        status = 130
    finally:
        os._exit(status)


def write_folder(text):
    with replacing("place") as (draft,):
        draft.mkdir()
        for name in "ab":
            (draft / name).write_text(text)


def write_file(text):
    write_whole("place", text)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
@pytest.mark.parametrize("kind", ["file", "folder", "folder on NFS"])
def test_a_stop_at_any_step_leaves_the_old_or_the_new(monkeypatch, kind, number):
    write = write_file if kind == "file" else write_folder
    if kind == "folder on NFS":
        monkeypatch.setattr(whole_files, "_exchange", lambda *_: False)
    write("new")
    new, found = contents(), []
    for step in count():
        write("old")
        old = contents()
        assert old.keys() == new.keys()
        if not is_stopped(lambda: write("new"), number, lambda at, *_, step=step: at == step):
            break
        assert Path("place").exists() or (kind, number) == ("folder on NFS", signal.SIGKILL)
        if number == signal.SIGKILL:
            recover("place")
        found.append([old, new].index(contents()))
    assert set(found) == {0, 1} and found == sorted(found)


def test_a_draft_in_use_is_left_alone():
    with replacing("place") as (draft,):
        draft.write_text("slow")
        write_whole("place", "quick")
    assert contents() == {"place": b"slow"}


def test_a_file_is_on_the_disk_before_it_replaces_another(monkeypatch):
    def fail(handle):
        raise OSError(errno.ENOSPC, "No space left on device")  # which some file systems tell only now

    write_folder("old")
    before = contents()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space left on device: 'place'"):
        write_folder("new")
    assert contents() == before


def test_links_modes_and_pipes_stay_what_they_are():
    Path("file").touch(0o640)
    Path("link").symlink_to("file")
    for path in ("link", "fresh"):
        save_tensors({"x": torch.ones(1)}, path)
    assert Path("link").is_symlink() and Path("file").stat().st_mode & 0o777 == 0o640 and load_tensors("file")
    Path("plain").touch()
    assert Path("fresh").stat().st_mode == Path("plain").stat().st_mode
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    write_whole("pipe", "text")
    assert os.read(reader, 9) == b"text" and Path("pipe").is_fifo()
    os.close(reader)


@pytest.mark.parametrize("opened_by", ["load", "run"])
def test_an_artifact_that_a_kill_left_aside_comes_back(cli, monkeypatch, opened_by):
    monkeypatch.setattr(whole_files, "_exchange", lambda *_: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # a fork cannot use a GPU
    old, new = (stepwell.compile(function, (torch.ones(2),)) for function in (torch.neg, torch.exp))
    old.save("saved")
    before = contents()

    def is_last_rename(_, event, arguments):
        return event == "os.rename" and Path(arguments[1]) == Path("saved").absolute()

    assert is_stopped(lambda: new.save("saved"), signal.SIGKILL, is_last_rename) and not Path("saved").exists()
    stepwell.load("saved") if opened_by == "load" else cli("run", "saved")
    assert contents() == before


@pytest.mark.parametrize(
    "command",
    [
        "compile {} -o out",
        "run {} --output out",
        "run {} --dump-ir out",
        "explain {} --html out",
        "bisect {} -o out --load faulty.py --insert-before decompose=crash",
    ],
)
def test_a_full_disk_leaves_the_earlier_output(cli, monkeypatch, command):
    Path("small.py").write_text(PROGRAM.format(4))
    Path("large.py").write_text(PROGRAM.format(1024))
    Path("faulty.py").write_text(
        "from xdsl.passes import ModulePass\n"
        "class Crash(ModulePass):\n    name = 'crash'\n    def apply(self, context, module): raise IndexError\n"
    )
    is_fault = command.startswith("bisect")
    cli(*command.format("large.py:program").split(), fails=is_fault)  # so that its kernels are in the cache
    cli(*command.format("small.py:program").split(), fails=is_fault)
    before = contents()
    with room_for(7000):
        message = cli(*command.format("large.py:program").split(), fails=True)
    assert message.startswith("stepwell: error: out") and "File too large" in message
    assert contents() == before


def test_a_full_disk_leaves_the_earlier_json():
    write_json(Path("out"), {}, [])
    before = contents()
    with pytest.raises(OSError, match="File too large: 'out'"), room_for(99):
        write_json(Path("out"), {"device": "x" * 99}, [])
    assert contents() == before


def kernel_for(backend):
    if backend == "cutedsl":
        pytest.importorskip("cutlass")
    return stepwell.compile(torch.neg, (torch.ones(64),), backend=backend).report.kernels[0]


@pytest.mark.parametrize("backend", ["triton", "cutedsl"])
def test_a_cache_that_cannot_be_written_is_one_warning(caplog, backend):
    Path("cache").touch()  # no user can make a folder in that
    kernel = kernel_for(backend)
    assert all(build.build(kernel, arch).cubin.startswith(b"\x7fELF") for arch in (80, 90))
    write_times(Path("cache/tuning/times").absolute(), ["flat"], [1.0])
    assert caplog.text.count("cannot write to the cache") == 1


def test_a_full_disk_spares_the_entries_that_are_there(caplog):
    kernel = kernel_for("triton")
    binary = build.build(kernel, 90)
    with room_for(0):
        assert build.build(kernel, 90) == binary and "cannot write" not in caplog.text
        with pytest.raises(StepwellError, match=r"File too large.*set TMPDIR"):
            build.build(kernel, 80)
    assert not list(Path("cache").rglob(".*")) and build.build(kernel, 80).cubin != binary.cubin


def test_tritons_own_cache_is_not_needed_and_stays_its_own(monkeypatch):
    import triton.compiler.compiler as compiler

    Path("triton").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(Path("triton").absolute()))
    assert build.build(kernel_for("triton"), 90).cubin.startswith(b"\x7fELF")
    with pytest.raises(NotADirectoryError):
        compiler.get_cache_manager("00")


def test_ctrl_c_in_python_does_not_wait_for_builds():
    started, done = [], threading.Event()

    def slow(item):
        started.append(item)
        if item == 0:
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        done.wait(30)

    handler, start = signal.signal(signal.SIGINT, signal.default_int_handler), time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            build_each(slow, range(1000))
    finally:
        done.set()
        signal.signal(signal.SIGINT, handler)
    assert time.monotonic() - start < 20 and len(started) <= os.cpu_count()


STUCK = """import hashlib, threading, time
from stepwell.whole_files import replacing

def write_slowly():
    with replacing("out") as (draft,):
        draft.write_text("half")
        print("stuck", flush=True)
        {}

{}
"""


@pytest.mark.parametrize(
    ("wait", "call"),
    [
        ("time.sleep(60)", "(worker := threading.Thread(target=write_slowly)).start(); worker.join()"),
        ("hashlib.pbkdf2_hmac('sha1', b'', b'', 10**9)", "write_slowly()"),
    ],
    ids=["in a worker", "in native code"],
)
def test_ctrl_c_ends_the_command_line_at_once(wait, call):
    Path("stuck.py").write_text(STUCK.format(wait, call))
    Path("out").write_text("old")
    before = contents()
    start = "import signal, stepwell.tools.cli as cli; signal.signal(2, signal.default_int_handler); cli.main()"
    command = [sys.executable, "-c", start, "opt", "--list-passes", "--load", "stuck.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "stuck\n"
            time.sleep(0.1)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=10) == ("", "stepwell: interrupted\n")
        finally:
            process.kill()
    assert process.returncode == 130 and contents() == before
