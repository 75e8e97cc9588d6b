"""The `cpu` back end: fused C++ ops over unpadded tokens."""
