"""The process and its machine: ranks, devices, signals, locks and safe writes. Nothing here knows of questions."""
