"""What all formats share: finding the header, the columns and the answers in rows of cells."""
