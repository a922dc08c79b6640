"""Checkpoints: `load/` reads them, `save/` writes ours, and `producers/` knows each one's config.

The files here are the data that those three pass around, from the simplest on:

- `files.Entry` is a tensor in a file, not read yet;
- `quant_config.QuantConfig` says which layers are quantized, and an `Encoding` says how;
- `scaled_entry.ScaledEntry` is an entry together with its scales;
- `sources.Source` is all the entries that make up one tensor of the model.
"""
