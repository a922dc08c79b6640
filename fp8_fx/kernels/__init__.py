"""Triton kernels, their launchers and the choice of tiles. Nothing else imports Triton."""
