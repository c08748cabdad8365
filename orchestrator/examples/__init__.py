"""The bundled examples. Each is one file with a `main(dev)`, so that a copy of it runs too."""

from pathlib import Path


def bundled() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("[!_]*.py"))}


def find_program(name: str) -> Path:
    """The file of this name, or else the example. Raises LookupError."""
    if Path(name).is_file():
        return Path(name).absolute()
    examples = bundled()
    if name not in examples:
        raise LookupError(f"{name!r} is neither a file nor an example ({', '.join(examples)})")
    return examples[name]
