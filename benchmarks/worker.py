"""Time one Python entry in a process of its own. Arguments: the data folder, module, function, JSON options."""

import importlib
import json
import resource
import sys
import time
import warnings
from pathlib import Path

import numpy as np

REPEAT_SECONDS, MOST_REPEATS = 2.0, 1000


def peak_bytes(field="VmHWM:"):
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, ru_maxrss starts from the parent's
        return 1024 * int(status.read_text().partition(field)[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def watch_compiler():
    """A list that gains the rise in resident memory across each compilation."""
    import jax

    rises, before = [], []

    def note(event, seconds, **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            before.append(peak_bytes("VmRSS:"))
        elif event.endswith("backend_compile_duration"):
            rises.append(peak_bytes("VmRSS:") - before[-1])

    jax.numpy.ones(1).block_until_ready()
    jax.monitoring.register_event_duration_secs_listener(note)
    return rises


def timed(call):
    start = time.perf_counter()
    result = call()
    return (time.perf_counter() - start) / getattr(call, "share", 1), result


def measure(call, compiles):
    """The first time, the best of the repeats that start within two seconds, and the result."""
    started = time.perf_counter()
    first, result = timed(call)
    times, started = ([], time.perf_counter()) if compiles else ([first], started)
    while not times or (len(times) < MOST_REPEATS and time.perf_counter() < started + REPEAT_SECONDS):
        del result
        seconds, result = timed(call)
        times.append(seconds)
    return min(times), first, result


def main(folder, module, function, options):
    data = {file.stem: np.load(file) for file in Path(folder).glob("*.npy")}
    warnings.simplefilter("error" if module == "ours" else "ignore", RuntimeWarning)
    calls = getattr(importlib.import_module(module), function)(data, **json.loads(options))
    calls, compiler = ([calls], watch_compiler()) if module == "ours" else (calls, [])
    before = peak_bytes()
    warm, first, answer = min((measure(call, module == "ours") for call in calls), key=lambda outcome: outcome[0])
    memory = peak_bytes() - before
    answer = answer() if callable(answer) else answer
    np.savez(
        Path(folder, "answer.npz"),
        warm=warm,
        first=first,
        memory=memory,
        compiler=sum(compiler),
        answer=np.nan if answer is None else answer,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
