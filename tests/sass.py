"""Reading the machine code of a cubin, with the disassembler that comes with Triton."""

import re
import subprocess
import tempfile

from triton import knobs


def _listing(cubin, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run([knobs.nvidia.cuobjdump.path, flag, file.name], capture_output=True, text=True).stdout


def spilled_bytes(cubin):
    return int(re.search(r"STACK:(\d+)", _listing(cubin, "-res-usage"))[1])


def main_loop(cubin):
    """The instructions of the longest loop."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", _listing(cubin, "-sass"))
    code = [(int(address, 16), text) for address, text in lines]
    jumps = [(int(found[1], 16), end) for end, text in code if (found := re.search(r"BRA.*0x([0-9a-f]+)", text))]
    start, end = max(jumps, key=lambda jump: jump[1] - jump[0])
    return [text for address, text in code if start <= address <= end]


def overwritten_operands(loop):
    """The instructions that write a register which an earlier, unfinished HGMMA reads as its first operand."""
    groups, faults = [set()], []
    for text in loop * 2:
        if found := re.match(r"HGMMA\S* R\d+, (?:R(\d+))?", text):
            groups[-1] |= set(range(int(found[1]), int(found[1]) + 4)) if found[1] else set()
            groups += [set()] * ("gsb0" in text)
        elif found := re.match(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\w+)", text):
            groups = groups[-1 - int(found[1], 16) :]
        elif (found := re.match(r"(?:@\S+ )?(\S+) (?:P\w+, )?R(\d+)", text)) and not found[1].startswith(("ST", "R2")):
            count = 4 if re.search(r"\.128|M.?88\.4", found[1]) else 2 if re.search(r"\.64|WIDE", found[1]) else 1
            if not set().union(*groups).isdisjoint(range(int(found[2]), int(found[2]) + count)):
                faults.append(text)
    return faults
