"""Print the docs' tables: `python -m asv_benchmarks.peers [TABLE ...]`."""

import argparse
import importlib
from pathlib import Path

import numbamm as nmm

# Not imported to find out: a table's peer may not be installed.
TABLES = sorted(
    path.stem
    for path in Path(__file__).parent.glob("[a-z]*.py")
    if "\ndef report(" in path.read_text("utf-8")
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}")
    chosen = parser.parse_args().tables or TABLES
    if unknown := set(chosen) - set(TABLES):
        parser.error(f"no table named {', '.join(sorted(unknown))}")
    nmm.show_config()
    for name in chosen:
        print(f"\n## {name}\n")
        importlib.import_module(f"{__package__}.{name}").report()
