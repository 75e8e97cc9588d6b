"""The forward pass of Llama's family, and its way of writing with a cache."""
