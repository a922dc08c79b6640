"""The Triton code of each number format. A format finds its module here by its name."""
