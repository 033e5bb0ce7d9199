"""Learn what a federated learning set-up leaks, and what protecting it costs.

`__init__.pyi` lists the public API. Its names load on first use: torch takes seconds, and `--help` does not need it.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
