"""List the forms of `treadle.patch` that the installed transformers has changed."""

import argparse
import sys
from importlib import import_module


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    try:
        release = f"transformers {import_module('transformers').__version__}"
        from treadle._patch.changed_forms import changes, examples
    except ImportError as error:
        print(f"treadle forms: it needs torch and transformers: {error}", file=sys.stderr)
        return 2
    changed = list(changes())
    for change in changed:
        print(f"{change.form.role.value}: {change.example} {change.outcome}")
    print(f"{release} has changed {len(changed)} of {len(examples())} known forms")
    return 1 if changed else 0
