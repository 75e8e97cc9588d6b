"""Exports to ONNX, and answers from one."""
