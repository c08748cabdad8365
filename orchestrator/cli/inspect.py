"""`python -m orchestrator inspect FILE:KERNEL`."""

import argparse
import sys

from orchestrator.cli.device_options import add_device_options, settings_from
from orchestrator.examples import find_program
from orchestrator.statuses import FAILED, Refusal


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", metavar="FILE:KERNEL", help="FILE may be an example's name")
    parser.add_argument(
        "--arg",
        action="append",
        default=[],
        dest="given",
        metavar="NAME=VALUE",
        help="a tensor, as x=float16[64,128], or a constant, as n=16. Without any, the file's "
        "main(dev) runs until it submits the kernel",
    )
    add_device_options(parser)


def execute(options: argparse.Namespace) -> int:
    from aicore_sim.lang import Kernel
    from orchestrator.inspection import arguments, report
    from orchestrator.program import load_program, print_traceback
    from runtime.errors import RingsideError, UsageError
    from runtime.settings import load_settings

    file, _, name = options.kernel.rpartition(":")
    if not file:
        raise Refusal(f"{options.kernel!r} is not FILE:KERNEL")
    try:
        path = find_program(file)
        settings = load_settings(options.platform, options.config, **settings_from(options))
    except (LookupError, UsageError) as error:
        raise Refusal(error) from None
    sys.argv = [str(path), *options.program_arguments]
    try:
        module = load_program(path)
        kernels = {key: x for key, x in vars(module).items() if isinstance(x, Kernel)}
        if name not in kernels:
            raise Refusal(f"{file} has no kernel `{name}`; it has {', '.join(kernels) or 'none'}")
        if kernels[name].is_native:
            raise Refusal(f"`{name}` is native code, whose use of the core cannot be seen")
        kernel, specs, origin = arguments.find(kernels[name], module, options.given, settings)
        print(report.heading(kernel, specs, origin, settings), flush=True)
        print(report.sections(kernel, specs, settings))
    except Refusal:
        raise
    except RingsideError as error:
        print(f"error: {error}", file=sys.stderr)
        return FAILED
    except Exception as error:
        print_traceback(error, path)
        return FAILED
    return 0
