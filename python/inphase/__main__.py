"""`python -m inphase` is the `inphase` command."""

import sys

from inphase.cli import main

if __name__ == "__main__":
    sys.exit(main())
