"""The command line: config, assembly, logging and reports."""
