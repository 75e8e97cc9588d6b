"""Generates answers, with an encoder-decoder or a decoder-only model."""
