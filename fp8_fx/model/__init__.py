"""A model as the package sees it: its layers by name, its recipe, and its records."""
