"""The task whose answers are generated, by an encoder-decoder or a decoder-only model."""
