"""`Folder` for class folders inside a zip or tar archive."""
