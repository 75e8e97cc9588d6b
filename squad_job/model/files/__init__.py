"""The files of a model's folder, here or on the Hugging Face Hub. They are read without TensorFlow."""
