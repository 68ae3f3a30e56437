"""Counts the arithmetic and the loads of a kernel's main loop, from the text that texelc prints."""

import re
from dataclasses import dataclass

_LOOP = re.compile(r"for \(int \w+ = 0; \w+ < (\w+)[; ]")
_MULTIPLY_ADD = re.compile(r"const (float|half|real)(\d*) \w+ = \S+ \* \S+ \+ \S+;")
_LOAD = re.compile(r"const .* = .*(load|read_image|read_texel|\*\(__(global|local)|\b[ap]\d+\[)")


@dataclass
class Work:
    """This is what one work-item does."""

    multiply_adds: int = 0
    in_half: int = 0
    """So many of the multiply-adds are in half precision, where the device has it."""
    loads: int = 0
    """A load moves one scalar or one vector, from any memory."""

    @property
    def ratio(self) -> float:
        return self.multiply_adds / max(1, self.loads)


def main_loop(source: str) -> Work:
    """Returns the work of the outermost loop that multiplies most, or of the code outside all loops if that does."""
    parts, turns = [Work()], [1]
    depth = 0
    """So many of the open blocks are loops, or lie inside one."""
    for line in map(str.strip, source.rpartition("__kernel")[2].splitlines()):
        if line.startswith("}"):
            turns.pop()
            depth = max(0, depth - 1)
        if line.endswith("{"):
            loop = _LOOP.match(line)
            if loop and not depth:
                parts.append(Work())
            depth += bool(loop or depth)
            turns.append(turns[-1] * (int(loop[1]) if loop and loop[1].isdecimal() else 1))
        work = parts[-1 if depth else 0]
        if found := _MULTIPLY_ADD.match(line):
            count = turns[-1] * int(found[2] or 1)
            work.multiply_adds += count
            work.in_half += count * (found[1] != "float")
        elif _LOAD.match(line):
            work.loads += turns[-1]
    return max(parts, key=lambda work: work.multiply_adds)
