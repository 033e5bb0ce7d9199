"""`python -m fl_lightning` is the `fl-lightning` command."""

import os
import sys

if __name__ == "__main__":
    # `python -m` looks in the working folder first, where a received model's files could stand in for a library.
    if not sys.flags.safe_path and sys.path[0] == os.getcwd():  # noqa: PTH109 - pathlib is not loaded yet.
        del sys.path[0]

    from fl_lightning.app.cli import main

    sys.exit(main())
