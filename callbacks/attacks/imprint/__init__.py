"""The imprint attack: the callback, its settings and the injected layers."""
