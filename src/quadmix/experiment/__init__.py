"""A run in five stages, a module each: prepare, search, verdict, write, report. `pipeline` calls them in order."""
