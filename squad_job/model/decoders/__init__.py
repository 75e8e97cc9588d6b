"""The forward pass of Llama's family, and its generation with a KV cache."""
