"""The report: what is gathered for it at the end of a run, and the page that shows it."""
