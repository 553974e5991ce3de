"""Makes `python -m tfpolicies` the same as the `tfpolicies` command."""

import sys

from tfpolicies.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
