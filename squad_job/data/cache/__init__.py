"""What is worked out once and kept, on the disk and on S3."""
