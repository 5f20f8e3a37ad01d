"""Estimate what a JAX function would cost on an H100, from the HLO that XLA compiles for one.

This is an estimate, never a timing: use it to compare two forms of a kernel and to find the
costly one, and do not quote it as a speed. It needs the environment that ``h100_compile.py``
describes. Import it before jax:

    from h100_cost import cost
    print(cost(lambda key, x: ..., key, x))     # arrays or ShapeDtypeStructs

``python h100_cost.py`` prints three estimates beside the H100's well-known speeds.

A kernel costs the largest of its instructions, its memory traffic and a launch. Kernels never
overlap, and every conditional takes its dearer branch. The model knows nothing of caches, so a
small temporary looks too dear, and a random gather from a large table or an atomic scatter looks
too cheap. Integer work runs at the float rate, and a custom call other than a matrix product
(cuSOLVER, Pallas) is charged for its bytes alone. Against disassembled kernels, the count of
instructions was within about 15% where a hash dominates, and about half where loads do.
"""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from h100_compile import compile_for_h100

INSTRUCTIONS, BYTES = 33e12, 3.35e12  # a second
FLOPS = {"exact": 55e12, "tf32": 400e12, "half": 800e12}
LAUNCH, SYNC = 3e-6, 10e-6  # seconds
ENOUGH_THREADS = 132 * 2048 // 4  # a quarter of full occupancy hides the latency of arithmetic

# Instructions an element; any other operation takes one.
WEIGHTS = {"divide": 8, "remainder": 20, "sqrt": 8, "rsqrt": 4, "exponential": 10, "gather": 2}
WEIGHTS |= dict.fromkeys(["log", "log-plus-one", "exponential-minus-one", "tanh", "erf"], 22)
WEIGHTS |= dict.fromkeys(["sine", "cosine", "tan", "atan2", "cbrt", "power"], 40)
SAME_INDEX = {"bitcast", "reshape", "tuple", "get-tuple-element"}
NEW_INDEX = {"broadcast", "slice", "dynamic-slice", "transpose", "reverse", "pad", "gather"}
FREE = SAME_INDEX | {"constant", "broadcast", "slice", "transpose", "complex", "real", "imag"}
FREE |= {"abs", "negate", "bitcast-convert"}
NO_KERNEL = SAME_INDEX | {"parameter", "constant", "after-all", "opt-barrier", "add-dependency"}


class Op(NamedTuple):
    name: str
    code: str
    dtype: str  # of a tuple, this and dims describe the first array
    dims: tuple
    bytes: int
    operands: list
    text: str

    @property
    def size(self):
        return math.prod(self.dims)

    def attribute(self, pattern):
        found = re.search(pattern, self.text)
        return found[1] if found else ""


@dataclass(frozen=True)
class Cost:
    milliseconds: float
    launches: int
    syncs: int  # waits by the host for a value on the device
    temporary_mib: float
    costliest: list  # (kernel, milliseconds in all, launches, what bounds it)

    def __str__(self):
        head = f"about {self.milliseconds:.3g} ms: {self.launches:,} launches, {self.syncs:,} syncs"
        lines = [f"  {ms:8.3f} ms {n:7,} x {name} ({by})" for name, ms, n, by in self.costliest]
        return "\n".join([f"{head}, {self.temporary_mib:,.0f} MiB of temporaries", *lines])


def parse(text):
    """Each computation's instructions, in order and with the root last."""
    computations = {}
    for entry, title, body in re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S):
        ops, root = {}, None
        line = r"^ +(ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)"
        for is_root, name, shape, code, inside, rest in re.findall(line, body, re.M):
            arrays = [
                (dtype, tuple(map(int, re.findall(r"\d+", dims))))
                for dtype, dims in re.findall(r"(\w+)\[([\d,]*)\]", shape)
            ] or [("pred", (0,))]
            bits = sum(int(re.search(r"\d+", t + "_8")[0]) * math.prod(d) for t, d in arrays)
            operands = [ops[operand] for operand in re.findall(r"%([\w.-]+)", inside)]
            ops[name] = Op(name, code, *arrays[0], bits // 8, operands, rest)
            root = name if is_root else root
        ops[root] = ops.pop(root)
        computations["ENTRY" if entry else title] = list(ops.values())
    return computations


def weight(op):
    codes = {operand.code for operand in op.operands}
    if op.code == "or" and codes == {"shift-left", "shift-right-logical"}:
        return -1  # the three make one rotation
    if op.code in FREE or (
        op.code == "convert" and {op.dtype, op.operands[0].dtype} <= {"s32", "u32"}
    ):
        return 0
    each = 20 if op.code == "divide" and op.dtype[0] in "su" else WEIGHTS.get(op.code, 1)
    return each * (2 if op.dtype.endswith(("64", "128")) else 1)


def product_seconds(op):
    """For a dot or a call to cuBLAS."""
    left = op.operands[0]
    axes = re.findall(r"\d+", op.attribute(r'lhs_contracting_dim\w*(?:=\{|":\[)([^}\]]*)'))
    exact = left.dtype != "f32" or re.search("highest|dot_f32_f32_f32", op.text, re.I)
    kind = "half" if left.bytes <= 2 * left.size else "exact" if exact else "tf32"
    return 2 * op.size * math.prod(left.dims[int(axis)] for axis in axes) / FLOPS[kind]


def demands(op, index, count, fusion):
    """For ``count`` elements of ``op`` at ``index``: the index and count that each operand needs.

    XLA's emitters keep nothing between threads. A value is computed anew for each element that
    reads it through a broadcast or a gather, and once for each different index that reads it.
    """
    moved = hash((index, op.code, op.dims, op.text.split(", metadata")[0]))
    for place, operand in enumerate(op.operands):
        share = count * operand.size / max(op.size, 1)
        if "kind=kCustom" in fusion.text or not operand.dims:  # Triton's tiles share their values
            yield operand, None, min(operand.size, count if "slice" in op.code else math.inf)
        elif op.code == "concatenate":  # only its own emitter computes all the parts together
            yield operand, index if "concatenate" in fusion.name else (moved, place), share
        elif op.code in ("reduce", "dot", "dynamic-update-slice", "scatter"):
            yield operand, moved, share
        elif op.code == "reduce-window":
            yield (
                operand,
                moved,
                count * math.prod(map(int, op.attribute(r"size=(\w+)").split("x"))),
            )
        elif op.code in NEW_INDEX:
            yield operand, moved, count
        else:
            yield operand, index, share


def fusion_work(fusion, body):
    """Instructions, threads, bytes and seconds of matrix products."""
    needed = defaultdict(dict)  # for each value, how many elements are computed at each index
    instructions = traffic = products = threads = 0
    in_place = set()
    for root in body[-1].operands if body[-1].code == "tuple" else body[-1:]:
        while root.code == "bitcast":
            root = root.operands[0]
        needed[root.name][None], written = root.size, root.bytes
        if root.code in ("dynamic-update-slice", "scatter"):
            in_place.add(root.name)
            update = root.operands[1 if root.code != "scatter" else -1]
            # A scatter reads and writes whole 32-byte sectors.
            written = (
                2 * min(root.bytes, 32 * update.size) if root.code == "scatter" else update.bytes
            )
            root = update
        traffic, threads = traffic + written, max(threads, root.size)

    for op in reversed(body):
        count = sum(needed[op.name].values())
        for index, part in needed[op.name].items():
            for operand, where, many in list(demands(op, index, part, fusion))[
                op.name in in_place :
            ]:
                needed[operand.name][where] = max(needed[operand.name].get(where, 0), many)
        if op.code == "parameter":
            traffic += op.bytes * min(count / max(op.size, 1), 1)
            instructions += count / 2  # loads, some of them vectorised
        elif op.code == "dot":
            products += product_seconds(op)
        elif op.code == "sort":  # a bitonic network
            levels = math.log2(max(op.dims[int(op.attribute(r"dimensions=\{(\d+)"))], 2))
            instructions += 8 * op.size * levels * (levels + 1)
        elif op.code in ("reduce", "reduce-window") or op.name in in_place:
            inputs = op.operands[op.name in in_place :]
            most = max((sum(needed[each.name].values()) for each in inputs), default=0)
            instructions += most * weight(op)
            if op.code == "reduce" and "kind=kLoop" not in fusion.text:
                threads = max(threads, op.operands[0].size / 16)
        else:
            instructions += count * weight(op)
    return instructions, threads, traffic, products


def kernel(op, computations):
    """The seconds that one launch takes, and what bounds it."""
    if op.code.startswith("fusion"):
        work = fusion_work(op, computations[op.attribute(r"calls=%([\w.-]+)")])
    elif op.code == "custom-call":
        products = product_seconds(op) if "lhs_contracting" in op.text else 0
        work = 0, 1, op.bytes + sum(operand.bytes for operand in op.operands), products
    else:
        inputs = [operand._replace(code="parameter", operands=[]) for operand in op.operands]
        work = fusion_work(op, [*inputs, op._replace(operands=inputs)])
    instructions, threads, traffic, products = work
    issuing = instructions / INSTRUCTIONS / min(max(threads, 1) / ENOUGH_THREADS, 1)
    bounds = {
        "instructions": issuing,
        "flops": products,
        "memory": traffic / BYTES,
        "launch": LAUNCH,
    }
    return max((seconds, bound) for bound, seconds in bounds.items())


def estimate(compiled, trips=4, counted_trips=None, top=4):
    """As ``cost``, for a function that is already compiled."""
    computations = parse(compiled.as_text())

    def seconds_of(runs):
        return sum(seconds * times for (_, seconds, _), times in runs.items())

    def run(title, times):
        """How often each (name, seconds, bound) happens when a computation runs ``times`` times."""
        runs, sync = Counter(), ("host synchronisation", SYNC, "sync")
        for op in computations[title]:
            callees = [name for name in re.findall(r"%([\w.-]+)", op.text) if name in computations]
            if op.code == "while":
                test, body = (op.attribute(rf"{part}=%([\w.-]+)") for part in ("condition", "body"))
                count = op.attribute(r'known_trip_count":\{"n":"(\d+)')
                if not count:
                    reads = [
                        x
                        for each in computations[test]
                        if each.code == "fusion"
                        for x in each.operands
                    ]
                    on_counter = all(x.dtype[0] in "su" and x.size == 1 for x in reads)
                    count = counted_trips if on_counter and counted_trips else trips
                    runs += run(test, times * (count + 1)) + Counter({sync: times * (count + 1)})
                runs += run(body, times * int(count))
            elif op.code == "conditional":
                runs += max((run(branch, times) for branch in callees), key=seconds_of)
                runs[sync] += times
            elif op.code in ("call", "async-start"):
                runs += run(callees[0], times)
            elif not (
                op.code in NO_KERNEL or op.code.endswith("-done") or "AllocateBuffer" in op.text
            ):
                runs[op.name, *kernel(op, computations)] += times
        return runs

    runs = run("ENTRY", 1)
    rows = [(name, 1e3 * seconds * n, n, bound) for (name, seconds, bound), n in runs.items()]
    syncs = sum(n for _, _, n, bound in rows if bound == "sync")
    memory = compiled.memory_analysis().temp_size_in_bytes / 2**20
    costliest = sorted(rows, key=lambda row: -row[1])[:top]
    return Cost(1e3 * seconds_of(runs), runs.total() - syncs, syncs, memory, costliest)


def cost(function, *args, trips=4, counted_trips=None, top=4):
    """The estimate for ``jax.jit(function)(*args)``, with its ``top`` costliest kernels.

    A loop whose length XLA does not know is taken to run ``trips`` times, or ``counted_trips``
    times if that is given and the loop tests only a counter, as ``fori_loop`` does.
    """
    return estimate(compile_for_h100(function, *args), trips, counted_trips, top)


if __name__ == "__main__":
    import jax
    import jax.numpy as jnp

    long, square = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(2**30,), (8192, 8192)])
    for name, known, function, *arrays in [
        ("x + 1, 4 GiB", "about 2.9 ms, at 3 TB/s", lambda x: x + 1, long),
        ("sum, 4 GiB", "about 1.4 ms, at 3 TB/s", jnp.sum, long),
        ("float32 product, 8192 square", "about 22 ms, at 50 TFLOP/s",
         lambda a, b: jnp.matmul(a, b, precision="highest"), square, square),
    ]:  # fmt: skip
        print(f"{name}: a real H100 takes {known}\nestimated {cost(function, *arrays)}\n")
