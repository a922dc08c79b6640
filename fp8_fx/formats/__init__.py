"""Number formats: how values become codes and scales, and the schemes that recipes name."""
