"""What makes a converted model at home in transformers, diffusers and their kin."""
