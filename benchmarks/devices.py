"""Time jaxreg on JAX's default device and on this machine's CPU, check that they agree, and print a Markdown table.

All jobs are first compiled side by side, untimed. Each is then timed alone, in a fresh process that loads its programs.
The exit status counts the jobs that failed or disagreed.
"""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from jobs import JOBS, real_jobs
from run import launch, print_device, worker_command

DEFAULT_JOBS = [
    "real/", "lasso/442x64", "lasso/100000x1000", "lasso/500x10000", "glm/logistic-10000x200", "glm/cox",
    "inference/cox", "group/20000x500", "multi-task/200x3000", "smooth/loess-200000", "smooth/spline-10000",
    "scale/targets-5000x500x2000",
]  # fmt: skip
DEVICE, CPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, {"JAX_PLATFORMS": "cpu"}
AGREEMENT = 0.02  # of the largest entry: two sweeps within the same tolerance may differ on correlated columns


def run(job, folder, where, limit):
    """None on success, else why there is no result."""
    environment = os.environ | where | {"JAXREG_CACHE_DIR": str(folder / "programs")}
    return launch(worker_command(job.ours, folder), limit, environment)


def compare(name, job, folder, limit):
    results = []
    for where in (DEVICE, CPU):
        if trouble := run(job, folder, where, limit):
            print(f"| {name} | {trouble} |", flush=True)
            return False
        results.append(dict(np.load(folder / "answer.npz")))
    device, cpu = results
    difference = np.abs(device["answer"] - cpu["answer"]).max() / np.abs(cpu["answer"]).max()
    times = f"{device['warm']:.3g} | {device['first']:.2f} | {cpu['warm']:.3g}"
    print(f"| {name} | {times} | **{cpu['warm'] / device['warm']:.3g}** | {difference:.0e} |", flush=True)
    return difference <= AGREEMENT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=DEFAULT_JOBS, help="job names, or their starts; see run.py --list")
    parser.add_argument("--real", type=Path, metavar="FOLDER", help="adds jobs for each .npz data set in it")
    parser.add_argument("--limit", type=float, default=600, metavar="SECONDS", help="for each process")
    args = parser.parse_args()
    jobs = (real_jobs(args.real) if args.real else {}) | JOBS
    names = [
        name for given in args.jobs for name in jobs if (name == given if given in jobs else name.startswith(given))
    ]
    print_device()
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(tempfile.mkdtemp(dir=scratch)) for name in names}

        def compile_job(name):
            for key, values in jobs[name].data().items():
                np.save(folders[name] / key, values)
            for where in (DEVICE, CPU):
                run(jobs[name], folders[name], where, args.limit)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(compile_job, names))
        print("| Job | Warm, s | First call, s | Warm on the CPU, s | Ratio | Difference |\n" + "|---" * 6 + "|")
        sys.exit(sum(not compare(name, jobs[name], folders[name], args.limit) for name in names))


if __name__ == "__main__":
    main()
