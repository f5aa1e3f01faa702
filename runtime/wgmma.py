"""Keeps a loop from overwriting the registers that a tensor-core instruction is still reading.

On Hopper, Triton leaves the last `wgmma`s of one turn running while the next turn computes their operands anew, in the
same registers. Now and then a product is wrong. Later Tritons copy each operand just before its use, but `ptxas` before
13.3 removes those copies. It cannot remove an `xor` with a zero that it does not know to be one.
"""

import re

_FROM_REGISTERS = re.compile(r"^\t(wgmma\.mma_async\S+ \{[^}]*\}), \{([^}]*)\}(,[^;]*;)", re.MULTILINE)
_FROM_MEMORY = re.compile(r"^\twgmma\.mma_async\S+ \{[^}]*\}, %rd", re.MULTILINE)
_END = re.compile(r"wgmma\.wait_group\.sync\.aligned 0;|\bbra\b")
_ZERO = "%ctaid.z"  # grids have one axis


def with_private_operands(ptx: str) -> str:
    def copied(found: re.Match[str]) -> str:
        end = _END.search(ptx, found.end())
        if end is None or end[0] != "bra":  # it is awaited within this turn
            return found[0]
        sources = found[2].split(",")
        copies = [f"private{number}" for number in range(len(sources))]
        steps = [f".reg .b32 zero, {', '.join(copies)};", f"mov.u32 zero, {_ZERO};"]
        steps += [f"xor.b32 {copy}, {source}, zero;" for copy, source in zip(copies, sources)]
        return f"\t{{ {' '.join(steps)} wgmma.fence.sync.aligned; {found[1]}, {{{', '.join(copies)}}}{found[3]} }}"

    if ptx.count("wgmma.mma_async") != len(_FROM_REGISTERS.findall(ptx)) + len(_FROM_MEMORY.findall(ptx)):
        raise ValueError("this Triton writes wgmma in a form that Stepwell cannot make safe")
    return _FROM_REGISTERS.sub(copied, ptx)
