"""`Predictor` against transformers' question-answering pipeline."""
