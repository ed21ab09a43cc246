"""Running one measurement in a fresh process, on chosen cores."""

import json
import os
import subprocess
import sys
import time


def measure(python, script, cores, *arguments, timeout=None):
    """What `script` reports as JSON on its last line, when confined to the first `cores` cores."""
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    done = subprocess.run(
        [python, script, *map(str, arguments)],
        env=os.environ | {"OMP_NUM_THREADS": str(cores)},
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return json.loads(done.stdout.splitlines()[-1])


def report(**figures):
    """The other side of `measure`. Adds this process's peak memory."""
    print("\n" + json.dumps(figures | {"mib": peak_mib()}))


def peak_mib():
    with open("/proc/self/status") as status:
        return round(next(int(x.split()[1]) for x in status if x.startswith("VmHWM")) / 1024)


def timed(function, *arguments, **options):
    began = time.perf_counter()
    result = function(*arguments, **options)
    return result, time.perf_counter() - began


def row(*cells):
    """One line of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))
