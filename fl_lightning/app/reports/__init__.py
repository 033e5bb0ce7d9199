"""Pages, plots and tables made from finished runs."""
