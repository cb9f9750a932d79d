"""Reading and writing files, whatever the stage: tables, limits on input, atomic writes and output folders."""
