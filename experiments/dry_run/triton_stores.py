"""Find the arguments that a Triton kernel writes, by following pointers through its IR."""

import functools
import re

_VALUE = re.compile(r"%[\w.$-]+")
_ARGUMENT = re.compile(r"(%[\w.$-]+): !tt\.ptr")
_LOOP_VALUE = re.compile(r"(%[\w.$-]+) = (%[\w.$-]+)")
_STORE = re.compile(r"tt\.(?:store|atomic_\w+) [^%]*(%[\w.$-]+)")


@functools.cache
def written_arguments(ttir: str) -> frozenset[str]:
    """A store through a pointer that cannot be followed counts for every argument."""
    head, *body = ttir[ttir.index("tt.func public") :].splitlines()
    # The members of a tuple are numbered, as in `%out.0`.
    origins = {value: {value[1:].partition(".")[0]} for value in _ARGUMENT.findall(head)}
    every = set().union(*origins.values())
    written = set(every if any("tt.call " in line for line in body) else ())
    for line in body:
        if store := _STORE.search(line):
            written |= origins.get(store[1]) or every
        elif "scf.for" in line or "scf.while" in line:
            origins |= {new: origins.get(old, set()) for new, old in _LOOP_VALUE.findall(line)}
        elif line.lstrip().startswith("%"):
            result, *operands = _VALUE.findall(line)
            moves_pointers = "!tt.ptr" in line and "tt.load" not in line
            origins[result] = {o for v in operands if moves_pointers for o in origins.get(v, ())}
    return frozenset(written)
