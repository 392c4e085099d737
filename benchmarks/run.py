"""Run jaxreg beside every installed peer, on JAX's default device, and print a Markdown table.

Every entry runs alone in a fresh process. Ratio is the peer's best time over jaxreg's warm time. Memory is the
rise in the process's peak after the data is loaded, so it includes the compiler, whose part is in brackets.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from jobs import JOBS, real_jobs

HERE = Path(__file__).parent
PATIENCE, START_UP_SECONDS = 2.3, 6  # a peer is stopped when it has taken this many times the fastest one's run


def launch(command, limit, environment=None):
    """None on success, else why there is no result."""
    if not shutil.which(command[0]):
        return "missing"
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True, env=environment
    ) as process:
        try:
            errors = process.communicate(timeout=limit)[1]
        except BaseException as error:
            os.killpg(process.pid, signal.SIGKILL)
            if isinstance(error, subprocess.TimeoutExpired):
                return "slower; stopped"
            raise
    if "No module named" in errors or "no package called" in errors:
        return "missing"
    return f"failed: {errors.strip().splitlines()[-1][:200]}" if process.returncode else None


def worker_command(entry, folder, python=sys.executable):
    place, function, options = entry
    return [python, HERE / "worker.py", folder, "peers" if place == "adelie" else place, function, json.dumps(options)]


def measure(entry, folder, data, programs, limit=None):
    place, function, options = entry
    if place != "R":
        command = worker_command(entry, folder, programs.get(place, sys.executable))
        return launch(command, limit) or dict(np.load(folder / "answer.npz"))
    if shutil.which(programs["R"]):
        for name, values in data.items():
            np.ascontiguousarray(values.T, float).tofile(folder / f"{name}.f64")
    if trouble := launch([programs["R"], HERE / "peers.R", folder, function, *options.values()], limit):
        return trouble
    values = np.fromfile(folder / "answer.f64")
    return {"warm": values[0], "answer": values[2:].reshape(-1, int(values[1])).squeeze()}


def accuracy(job, data, answer, ours):
    if job.violation:
        value = job.violation(data, answer)
        return f"{value:.0e}" if value < 0.01 else f"{value:.5g}"
    if ours is None or np.isnan(answer).all():
        return ""
    ours = job.comparable(ours)
    return f"differs by {np.abs(answer - ours).max() / job.size(ours):.0e}"


def run(name, job, programs):
    data = job.data()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["JAXREG_CACHE_DIR"] = str(folder / "programs")
        for key, values in data.items():
            np.save(folder / key, values)
        ours = measure(job.ours, folder, data, programs)
        if isinstance(ours, str):
            print(f"| {name} | {ours} |", flush=True)
            return False
        stored = measure(job.ours, folder, data, programs)  # a second process finds the programs of the first
        ours["warm"] = stored["warm"]  # from one process, as each peer's is
        fastest, timed, others = np.inf, [], []
        for peer, entry in job.peers.items() if programs else ():
            result = measure(
                entry,
                folder,
                data,
                programs,
                None if np.isinf(fastest) else PATIENCE * fastest + START_UP_SECONDS,
            )
            if isinstance(result, str):
                others.append(f"{peer} {result}")
                continue
            fastest = min(fastest, result["warm"])
            timed.append((float(result["warm"]), peer, accuracy(job, data, result["answer"], ours["answer"])))
    (seconds, peer, error), *slower = sorted(timed) or [(None, "", "")]
    cells = [
        name,
        f"{ours['warm']:.3g}",
        f"{stored['first']:.2f} ({ours['first']:.1f})",
        f"{ours['memory'] / 1e6:.0f} ({ours['compiler'] / 1e6:.0f})",
        accuracy(job, data, ours["answer"], None),
        peer,
    ]
    cells += [f"{seconds:.3g}", error, f"**{seconds / ours['warm']:.3g}**"] if peer else ["", "", ""]
    print(
        "|",
        " | ".join([*cells, ", ".join([f"{peer} {seconds:.3g}" for seconds, peer, _ in slower] + others)]),
        "|",
        flush=True,
    )
    return True


def print_device():
    describe = "import jax; print(f'JAX {jax.__version__} on {jax.devices()[0].device_kind}')"
    subprocess.run([sys.executable, "-c", describe], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["real/", "hard/", "lasso/"], help='starts of job names, or "all"')
    parser.add_argument("--list", action="store_true", help="name the jobs and stop")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--adelie", default=sys.executable, metavar="PYTHON", help="an interpreter that has adelie")
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--real", type=Path, metavar="FOLDER", help="adds jobs for each .npz data set in it")
    args = parser.parse_args()
    jobs = (real_jobs(args.real) if args.real else {}) | JOBS
    chosen = [name for name in jobs if "all" in args.jobs or name.startswith(tuple(args.jobs))]
    if args.list or not chosen:
        sys.exit("\n".join(jobs))
    print_device()
    print(
        "| Job | Warm, s | First call (first ever), s | Memory (compiler), MB | Violation | "
        "Fastest peer | Its time, s | Its accuracy | Ratio | Other peers, s |"
    )
    print("|---" * 10 + "|", flush=True)
    programs = {} if args.alone else {"adelie": args.adelie, "R": args.rscript}
    sys.exit(sum(not run(name, jobs[name], programs) for name in chosen))


if __name__ == "__main__":
    main()
