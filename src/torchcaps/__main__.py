"""`python -m torchcaps`, which is also how torchrun starts it."""

import sys

from torchcaps.cli import main

if __name__ == "__main__":
    sys.exit(main())
