"""The Triton sources. Start at `linear.py`. Their constants come from `launch/config.py`."""
