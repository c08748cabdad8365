"""`python -m runtime.native MODULE FILE`: write the module's object code to this open file."""

import os
import sys
from pathlib import Path


def main(module: str, file: int) -> None:
    # The user's numba settings are for their own code. They would change ours, which is cached.
    for name in [name for name in os.environ if name.startswith("NUMBA_")]:
        del os.environ[name]
    os.chdir(Path(__file__).parent)  # away from any `.numba_config.yaml`
    # The builder optimises the linked code itself. Debug information comes with some profilers.
    os.environ.update(NUMBA_OPT="0", NUMBA_ENABLE_PROFILING="0")

    from runtime import machine_code
    from runtime.native.build import build

    with open(file, "wb") as output:
        output.write(build(module, machine_code.target_machine(3)))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
