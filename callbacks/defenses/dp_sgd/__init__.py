"""DP-SGD: the callback, and the ways to each record's gradient."""
