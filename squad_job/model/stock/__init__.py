"""transformers' own TensorFlow models, which run whatever we have no architecture for. They are imported on use."""
