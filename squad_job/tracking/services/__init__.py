"""One file for each choice of --report_to, named after it. Each has a `TRACKER`, and is found by being here."""
