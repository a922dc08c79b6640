"""Loading. `loading.load` shows the steps in order: open, plan, and only then fill the model."""
