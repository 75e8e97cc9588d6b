"""Turns logits into answers, and answers into scores. It needs no TensorFlow."""
