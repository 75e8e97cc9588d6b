"""The kinds of question answering. Each plugs into the Task seam."""
