"""`python -m fl_lightning` is the `fl-lightning` command."""

import sys

from fl_lightning.app.cli import main

if __name__ == "__main__":
    sys.exit(main())
