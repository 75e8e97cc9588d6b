"""The release's number. Stored formats have versions of their own."""

VERSION = "2.0.0"
