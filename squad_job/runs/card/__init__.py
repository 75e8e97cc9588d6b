"""The README.md of a model's folder, which the Hugging Face Hub shows as its card."""
