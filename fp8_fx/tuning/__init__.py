"""Decide what runs a problem: check the candidates, time them, and remember the winner."""
