"""Saving. `saving.save` shows the steps in order: write to a scratch folder, then move in."""
