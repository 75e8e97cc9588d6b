"""Reports a run's metrics. Each file of `services/` is a choice of --report_to."""
