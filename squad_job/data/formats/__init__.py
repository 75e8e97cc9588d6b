"""Each kind of question file, turned into the same unchecked records."""
