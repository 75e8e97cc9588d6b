"""For --multi_span: from tags to each question's set of answers, and the scores of such sets."""
