"""Builds C and C++ kernels with the machine's compilers, for the benchmarks and the tests."""

import subprocess
from pathlib import Path


def build(path: Path, source: str, *options: str, cpp: bool = False) -> Path:
    compiler = ["c++", "-std=c++17", "-xc++"] if cpp else ["cc", "-xc"]
    headers = f"-I{Path(__file__).parent}"
    command = [*compiler, "-O1", "-shared", "-fPIC", headers, "-", "-o", path, *options]
    subprocess.run(command, input=f'#include "kernel.h"\n{source}', text=True, check=True)
    return path
