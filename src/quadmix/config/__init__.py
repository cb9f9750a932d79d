"""Every option, declared once. The command line, the Python keywords and docs/options.md are made from these."""
