"""The task whose answers are all the spans that answer a question."""
