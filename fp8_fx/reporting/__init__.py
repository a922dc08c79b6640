"""Views of what the backend has recorded."""
