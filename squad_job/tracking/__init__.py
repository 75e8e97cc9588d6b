"""Where a run reports. Each file of `services/` is a choice of --report_to."""
