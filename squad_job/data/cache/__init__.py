"""Caches windows and teachers' logits, on the disk and on S3."""
