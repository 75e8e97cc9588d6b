"""The release's number. Stored formats have versions of their own."""

VERSION = "1.1.0"
