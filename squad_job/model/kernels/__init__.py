"""How a device runs a model: its building blocks, its precision, and tracing and compiling."""
