"""`python -m benchmarks [NAME ...]`: print each row beside its baseline and its target."""

import argparse
import importlib
import os
import sys
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

from runtime.machine_code import host_cpu

_HELPERS = {"harness", "c_kernels"}
NAMES = sorted({path.stem for path in Path(__file__).parent.glob("[!_]*.py")} - _HELPERS)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"no benchmark is called {', '.join(unknown)}; choose from {', '.join(NAMES)}")
    blas = ", ".join(
        f"{pool['internal_api']} ({pool.get('architecture')}, {pool['num_threads']} threads)"
        for pool in threadpool_info()
    )
    print(f"{len(os.sched_getaffinity(0))} CPUs ({host_cpu()[0]}), numpy {np.__version__}, {blas}")
    print(f"{'':52}{'result':>9}{'must':>8}{'aim':>8}")
    missed = False
    for name in names:
        for row in importlib.import_module(f"benchmarks.{name}").rows():
            must, aim = ("" if limit is None else f"{limit:.3g}" for limit in (row.must, row.aim))
            line = f"{row.name:52}{row.value:9.3g}{must:>8}{aim:>8}  {row.verdict:7}{row.detail}"
            print(line, flush=True)
            missed |= row.verdict == "MISSED"
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
