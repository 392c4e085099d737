"""Count what an accelerator's schedule would do, beside a CPU's, and print a Markdown table. It needs only a CPU.

A GPU waits for the host at each branch, at each test of a loop of unknown length, and at the end of each program.
Heavy kernels are products, sorts, scatters and running sums. Arithmetic is that of the products. Turns are those of all
loops, which run one after another. The counts come from the traced programs, before the compiler simplifies them.
"""

import argparse
import collections
import math
import os
from functools import partial

import datasets
import jax
import ours
from jax.extend.core import jaxpr_as_fun
from jobs import JOBS, versus

from jaxreg.core import programs

COUNTED_JOBS = {
    **{name: JOBS[name] for name in ("lasso/500x10000", "glm/logistic-10000x200", "fused/2000x500")},
    "sparse-logistic/2000x3000": versus(partial(datasets.words, 2000, 3000), "sparse", family="binomial"),
    **{f"spline/{n}": versus(partial(datasets.curve, n), "spline") for n in (1000, 10_000, 100_000)},
}
HEAVY = ("dot_general", "jaxreg_sparse_product", "sort", "top_k", "scatter", "cum")
PARTS = {"jit": ["jaxpr"], "scan": ["jaxpr"], "while": ["body_jaxpr"], "cond": ["branches"]}
totals = collections.Counter()


def cost(equation):
    name, shapes = equation.primitive.name, [variable.aval.shape for variable in equation.invars]
    counts = collections.Counter(waits=name == "cond", kernels=name.startswith(HEAVY))
    if name == "dot_general":
        summed = math.prod(shapes[0][axis] for axis in equation.params["dimension_numbers"][0][0])
        counts["arithmetic"] = 2 * summed * equation.outvars[0].aval.size
    if name == "jaxreg_sparse_product":
        counts["arithmetic"] = 2 * math.prod(shapes[0][:-1]) * shapes[1][0]
    if name == "scan":
        counts["turns"] = equation.params["length"]
    return counts


def counting(jaxpr, **own):
    """The same program, which adds to `totals` each time that it, or any part of it, runs."""
    if isinstance(jaxpr, tuple):
        return tuple(map(counting, jaxpr))
    counts = sum(map(cost, jaxpr.eqns), collections.Counter(own))
    note = jax.make_jaxpr(lambda: jax.debug.callback(lambda: totals.update(counts)))()
    equations = list(note.eqns) if counts else []
    for equation in jaxpr.eqns:
        parts = {key: counting(equation.params[key]) for key in PARTS.get(equation.primitive.name, ())}
        if equation.primitive.name == "while":
            parts["cond_jaxpr"] = counting(equation.params["cond_jaxpr"], waits=1, turns=1)
        effects = equation.effects | note.effects if parts else equation.effects
        equations.append(equation.replace(params=equation.params | parts, effects=effects))
    return jaxpr.replace(eqns=equations, effects=jaxpr.effects | note.effects)


def compile_counting(function, options, signature, compile_program=programs._compile):
    def counted(*arguments):
        own, inputs = programs._Signature.of(arguments)
        jaxpr, shapes = jax.make_jaxpr(lambda *inputs: function(*own.arguments(inputs)), return_shape=True)(*inputs)
        return jax.tree.structure(shapes).unflatten(jaxpr_as_fun(counting(jaxpr, waits=1))(*inputs))

    return compile_program(counted, options, signature)


def count(job, schedule):
    os.environ["JAXREG_SCHEDULE"] = schedule
    totals.clear()
    getattr(ours, job.ours[1])(job.data(), **job.ours[2])()
    jax.effects_barrier()
    return totals.copy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(COUNTED_JOBS), help="job names; see also run.py --list")
    os.environ["JAXREG_CACHE_DIR"], programs._compile = "off", compile_counting
    print("| Job | Host waits | Heavy kernels | Turns | Arithmetic, GFLOP |\n" + "|---" * 5 + "|")
    for name in parser.parse_args().jobs:
        accelerator, cpu = (count((JOBS | COUNTED_JOBS)[name], schedule) for schedule in ("accelerator", ""))
        cells = [f"{accelerator[key]:,} ({cpu[key]:,})" for key in ("waits", "kernels", "turns")]
        cells.append(f"{accelerator['arithmetic'] / 1e9:.1f} ({cpu['arithmetic'] / 1e9:.1f})")
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
