"""Checks the kernel programs against the call stack of the oldest kernel that ulb runs on.

Recent kernels give each function a stack of its own, so a test on one would not notice.
Usage: check_bpf_stack.py LLVM_OBJDUMP OBJECT
"""

import re
import subprocess
import sys
from dataclasses import dataclass, field

MOST_BYTES = 512
MOST_FRAMES = 8
FRAME_UNIT = 32


@dataclass
class Function:
    section: str
    start: int
    stack: int = 0
    # Each is a function's name, or the number of an instruction in .text.
    calls: list[str | int] = field(default_factory=list)

    def frame(self) -> int:
        return -(-max(self.stack, 1) // FRAME_UNIT) * FRAME_UNIT


def read(objdump: str, path: str) -> dict[str, Function]:
    listing = subprocess.check_output([objdump, "--disassemble", "--reloc", "--demangle", path], text=True)
    functions: dict[str, Function] = {}
    section, current, offset = "", Function("", 0), 0
    from_frame: set[str] = set()
    for line in listing.splitlines():
        if found := re.match(r"Disassembly of section (.*):", line):
            section = found[1]
        elif found := re.match(r"([0-9a-f]+) <(.*)>:", line):
            current = functions[found[2]] = Function(section, int(found[1], 16) // 8)
        elif found := re.match(r"\s*(\d+):\t85 10 .*call (\S+)", line):
            offset = int(found[2], 16) + 1
            current.calls.append(int(found[1]) + offset)
        elif found := re.search(r"R_BPF_64_32\s+(.*)", line):
            current.calls[-1] = offset if found[1] == ".text" else found[1]
        elif found := re.search(r"r10 - (0x\w+)", line):
            current.stack = max(current.stack, int(found[1], 16))
        elif found := re.search(r"(r\d) = r10$", line):
            from_frame.add(found[1])
        elif (found := re.search(r"(r\d) \+= -(0x\w+)", line)) and found[1] in from_frame:
            from_frame.remove(found[1])
            current.stack = max(current.stack, int(found[2], 16))
    return functions


def chains(functions: dict[str, Function], name: str) -> list[list[str]]:
    starts = {it.start: name for name, it in functions.items() if it.section == ".text"}
    callees = {call if isinstance(call, str) else starts[call] for call in functions[name].calls}
    return [[name, *rest] for callee in sorted(callees) for rest in chains(functions, callee)] or [[name]]


def main() -> int:
    functions = read(*sys.argv[1:])
    programs = [name for name, function in functions.items() if function.section != ".text"]
    if not programs:
        sys.exit("the object has no programs")
    status = 0
    for program in programs:
        sized = [(sum(functions[it].frame() for it in chain), chain) for chain in chains(functions, program)]
        too_much = [(size, chain) for size, chain in sized if size > MOST_BYTES or len(chain) > MOST_FRAMES]
        for size, chain in sorted(too_much, reverse=True)[:3]:
            frames = " > ".join(f"{name} ({functions[name].stack})" for name in chain)
            print(f"{size} of {MOST_BYTES} bytes, in {len(chain)} of {MOST_FRAMES} frames: {frames}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
