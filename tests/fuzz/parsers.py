"""Feeds damaged input to each of Stepwell's readers. Any outcome but success or a quick `StepwellError` is a fault.

python tests/fuzz/parsers.py --seconds 60           # for each reader
python tests/fuzz/parsers.py pt2 --seed 417         # one case again, with its traceback
"""

import argparse
import copy
import io
import itertools
import json
import random
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
import zipfile
import zlib
from collections import Counter
from contextlib import chdir, contextmanager
from functools import cache
from pathlib import Path

import stepwell
import torch
from stepwell import StepwellError
from stepwell.dialects.text import parse_module, print_module
from stepwell.ir.passes import resolve_pipeline
from stepwell.lowering.pipeline import DEFAULT_PIPELINE, PASSES
from stepwell.tensor_files import load_tensors, save_tensors

TESTS = Path(__file__).parents[1]
SECONDS, BYTES = 5, 2**31  # for one case
ODD_TOKENS = [
    "-1",
    "0",
    "none",
    "[]",
    "()",
    "{}",
    "1.5",
    '""',
    "true",
    "s0",
    "u7",
    "#9",
    "9" * 30,
    "9" * 5000,
    "²",
    "\0",
]
ODD_VALUES = [None, True, -1, 0, 1, 2**31, 2**40, 2**70, 1.5, "", "x", "\ud800", "../x", [], [[]], [-1], {}, {"x": 1}]


class TooSlow(BaseException):
    """No `except Exception` in a reader hides it."""


@contextmanager
def capped(seconds=SECONDS, memory=BYTES):
    """Caps the processor time, and the memory that the process may add to what it has."""

    def stop(*_):
        raise TooSlow

    taken = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGPROF, stop)
    resource.setrlimit(resource.RLIMIT_AS, (taken + memory, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        signal.signal(signal.SIGPROF, handler)


def damaged(text, chance):
    """Half of the changes swap a token for one of its own kind, since those get past the syntax."""
    tokens = re.findall(r'"[^"\n]*"|[\w.%@!#$]+|\s+|.', text)
    for _ in range(chance.choice([1, 1, 2, 3])):
        at = chance.choice([at for at, token in enumerate(tokens) if token.strip()] or [0])
        if chance.random() < 0.5 and tokens:
            kind = kind_of(tokens[at])
            tokens[at] = chance.choice(
                [token for token in dict.fromkeys(tokens + ODD_TOKENS) if kind_of(token) == kind]
            )
        else:
            other = chance.choice(chance.choice([tokens or ODD_TOKENS, ODD_TOKENS]))
            tokens[at : at + chance.choice([0, 1, 1, 1, 3])] = chance.choice([[], [other], [other]])
    return "".join(tokens)


def kind_of(token):
    return "0" if token[0].isdigit() else ("a", "." in token) if token[0].isalpha() else token[0]


def damaged_json(value, chance):
    def places(container):
        for key in container if isinstance(container, dict) else range(len(container)):
            yield container, key
            if isinstance(container[key], dict | list):
                yield from places(container[key])

    holder = [copy.deepcopy(value)]
    for _ in range(chance.choice([1, 1, 2])):
        found = list(places(holder))
        container, key = chance.choice(found)
        old, action = container[key], chance.randrange(5)
        if action == 0 and container is not holder:
            del container[key]
        elif action == 1 and isinstance(old, str) and old:
            container[key] = damaged(old, chance)
        elif action == 2:
            container[key] = copy.deepcopy(chance.choice(ODD_VALUES))
        else:
            container[key] = copy.deepcopy(chance.choice([it[at] for it, at in found if type(it[at]) is type(old)]))
    return holder[0]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.table = torch.nn.Linear(4, 4), torch.arange(4.0)

    def forward(self, x, *, extra):
        y = self.layer(x) + self.table + extra["z"]
        y = torch.cond(y.sum() > 0, lambda t: t + 1, lambda t: t * 2, (y,))
        return y[::2].flatten().max(0)[1], {"found": y.nonzero()}, x.view(-1, 8) * x.shape[0]


def members_of(module, args, kwargs, dynamic_shapes):
    torch.export.save(torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes), saved := io.BytesIO())
    with zipfile.ZipFile(saved) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def written(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile("program.pt2", "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(f"program/{name}", data)
    return "program.pt2"


@cache
def exported():
    sizes = {"x": {0: torch.export.Dim.AUTO}, "extra": {"z": None}}
    return members_of(Model(), (torch.ones(10, 4),), {"extra": {"z": torch.ones(4)}}, sizes)


@cache
def ir_texts():
    """Each level of programs that between them use most ops."""

    def scatter(x, at):
        return torch.zeros(9, 8).index_add(0, at, x.softmax(1)[at].cumsum(0)).t()[1:]

    def attend(x):
        y = stepwell.inline_asm_elementwise(x, asm_str="mov.b32 $0, $1;", constraints="=r,r", dtype=torch.float32)
        return torch.nn.functional.scaled_dot_product_attention(x, x, y, is_causal=True), x[0, 0].sin() @ x[0, 0].t()

    size = torch.export.Dim("size", min=2, max=99)
    modules = [
        stepwell.import_program(scatter, (torch.ones(5, 8), torch.tensor([0, 1])), dynamic_shapes=({0: size}, None)),
        stepwell.import_program(attend, (torch.ones(1, 1, 32, 16),)),
    ]
    texts = {path.read_text() for path in [*TESTS.glob("samples/*.mlir"), TESTS / "filecheck/dialects/round_trip.mlir"]}
    for module, name in itertools.product(modules, DEFAULT_PIPELINE.split(",")):
        texts |= {str(module), str(stepwell.run_passes(module, name))}
    return sorted(text for text in texts if len(text) < 12_000)


def expression(chance, atoms, forms, depth=4):
    if depth == 0 or chance.random() < 0.2:
        return chance.choice(atoms)
    return chance.choice(forms).format(*(expression(chance, atoms, forms, depth - 1) for _ in range(3)))


def read_ir(chance):
    text = damaged(chance.choice(ir_texts()), chance)
    return lambda: print_module(parse_module(text))


def read_size(chance):
    atoms = ["s0", "s0", "s1", "d0", "0", "1", "-3", "7", "9" * 20, "true", "1.5", "none"]
    calls = [f"{name}({{}}, {{}})" for name in "floordiv mod min max eq ne lt ge and or".split()]  # noqa: SIM905
    size = expression(chance, atoms, [*calls, "({} + {})", "{} - {}", "{} * {}", "-{}", "and({})", "or()"], 3)
    tensor = f"!prim.tensor<[{size}], f32>"
    uses = [
        f"func.func @main() {{ host.guard({size}) func.return }}",
        f"func.func @main(%x: {tensor}) {{ func.return }}",
        f"func.func @main(%x: !prim.tensor<[4], f32>) {{ %y = prim.view(%x, index=[{size}]) : {tensor} func.return }}",
        f"func.func @main(%x: !prim.tensor<[4], f32>) {{ %y = prim.view(%x, index=[{size}]) : !prim.tensor<[4], f32>"
        " func.return }",
    ]
    text = f"host.symbol(s0, hint=4) host.symbol(s1, hint=2) {chance.choice(uses)}"
    return lambda: print_module(parse_module(text))


def read_pipeline(chance):
    kind = chance.choice([kind for kind in PASSES.values() if kind.__dataclass_fields__.keys() - {"name"}])
    values = [*ODD_TOKENS, "4", "1,2", "loop", '"a\\"b"', '"\\q"', "1e999", "-", "false"]
    options = " ".join(f"{name}={chance.choice(values)}" for name in kind.__dataclass_fields__ if chance.random() < 0.5)
    text = f"decompose,{kind.name}{{{options}}},fuse"
    text = damaged(text, chance) if chance.random() < 0.5 else text
    return lambda: resolve_pipeline(text, PASSES)


def read_asm(chance):
    text = ".reg .b16 t<2>; .reg .pred p; mov.b32 {t0, t1}, $1; setp.lt.f16 p, t0, t1; mov.b32 $0, (1 << 3) | 0x10;"
    text += " { @!p add.rn.f32 $0, ${1}, 0f3F800000; } mul.f32 $0, $0, 1.5e3; lop3.b32 $0, $0, $1, 7 / 2, 0xE8;"
    text += " bfe.u32 $0, $0, 4, 8; prmt.b32 $0, $0, $1, 0x3210; cvt.rn.f16.f32 t0, $1; shl.b32 $0, $0, 3; // done"
    constraints, pack = "=r,r", 1
    if chance.random() < 0.25:
        constraints, pack = damaged("=&r,0,~{memory}", chance), chance.choice([1, 1, 2, 0, 2**40])
    else:
        text = damaged(text, chance)
    settings = {"asm_str": text, "constraints": constraints, "dtype": torch.int32, "pack": pack}
    return lambda: stepwell.inline_asm_elementwise(torch.ones(3), **settings)


def importing(name, content):
    path = written(exported() | {name: json.dumps(content).encode()})
    return lambda: print_module(stepwell.import_program(path))


def read_guard(chance):
    atoms = [*["L['x'].size()[0]"] * 5, "L['x']", "L['extra']", "L", "0", "2", "-1", "99", "1.5", "'a'", "True", "1j"]
    forms = [f"({{}} {sign} {{}})" for sign in "+ - * / // % ** << & == != < >= and or".split()]  # noqa: SIM905
    forms += ["(not {})", "max({}, {})", "min()", "math.floor({})", "({})[{}]", "({} if {} else {})", "({}).size()"]
    program = json.loads(exported()["models/model.json"])
    return importing("models/model.json", program | {"guards_code": [expression(chance, atoms, forms, 3)]})


def read_pt2(chance):
    name = chance.choice([*["models/model.json"] * 6, *(name for name in exported() if name.endswith(".json"))])
    return importing(name, damaged_json(json.loads(exported()[name]), chance))


@cache
def tensor_file():
    base = torch.ones(4, 6)
    save_tensors({"a": base, "tied": base, "turned": base.t(), "rare": base.to(torch.complex64)}, "tensors")
    content = Path("tensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def read_tensors(chance):
    header, data = tensor_file()
    if chance.random() < 0.7:
        notes = damaged_json(json.loads(header["__metadata__"]["stepwell"]), chance)
        header = header | {"__metadata__": {"stepwell": json.dumps(notes)}}
    else:
        header = damaged_json(header, chance)
    text = json.dumps(header).encode()
    Path("tensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    return lambda: load_tensors("tensors")


def read_manifest(chance):
    with zipfile.ZipFile(TESTS / "samples/format-1-artifact.zip") as archive:
        name = next(name for name in archive.namelist() if name.endswith("manifest.json"))
        manifest = damaged_json(json.loads(archive.read(name)), chance)
        if not (path := Path("artifact", name)).exists():
            archive.extractall("artifact")
    if isinstance(manifest, dict) and chance.random() < 0.8:  # as a tool that edits it would
        manifest["checksum"] = zlib.crc32(json.dumps(manifest.get("contents")).encode())
    path.write_text(json.dumps(manifest))
    return lambda: stepwell.load(path.parent)


READERS = {name.removeprefix("read_"): read for name, read in list(globals().items()) if name.startswith("read_")}


def outcome_of(reader, seed):
    """Either "read" or "refused", unless it raises. It writes into the current folder."""
    read = READERS[reader](random.Random(seed))
    try:
        with capped():
            read()
    except StepwellError:
        return "refused"
    return "read"


def fuzz(reader, seconds, start):
    """Prints the first seed of each kind of fault, and gives their number."""
    READERS[reader](random.Random(0))  # which makes the samples
    counts, end = Counter(), time.process_time() + seconds
    for seed in itertools.takewhile(lambda _: time.process_time() < end, itertools.count(start)):
        try:
            counts[outcome_of(reader, seed)] += 1
        except (Exception, TooSlow) as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if "/stepwell/" in frame.filename and frame.filename != __file__]
            frame = (own or frames)[-1]
            if (kind := f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}") not in counts:
                print(f"{reader} --seed {seed}: {kind}: {str(error)[:100]!a}", flush=True)
            counts[kind] += 1
    read, refused = counts.pop("read", 0), counts.pop("refused", 0)
    print(f"{reader}: {read} read, {refused} refused, {counts.total()} faults", flush=True)
    return counts.total()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("readers", nargs="*", default=list(READERS), help=f"some of {', '.join(READERS)}")
    parser.add_argument("--seconds", type=float, default=10, help="of processor time, for each reader")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="run only this one")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        if arguments.seed is not None:
            print(*(outcome_of(reader, arguments.seed) for reader in arguments.readers))
            return 0
        return int(sum(fuzz(reader, arguments.seconds, arguments.start) for reader in arguments.readers) > 0)


if __name__ == "__main__":
    sys.exit(main())
