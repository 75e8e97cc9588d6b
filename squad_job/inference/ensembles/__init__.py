"""Answers with several models as one."""
