"""Folders, S3 and other fsspec services behind one narrow interface. No torch."""
