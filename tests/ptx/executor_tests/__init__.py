"""Tests of the executor itself, on small pieces of PTX. They need no compiler."""
