"""The update that `train` runs on a GPU, exported so that it can be modelled without one and checked on one."""
