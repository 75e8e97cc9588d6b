"""The task whose answer is one span of the context."""
