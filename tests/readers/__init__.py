"""Other readers on our files: each gets our numbers, or refuses with a message that names us."""
