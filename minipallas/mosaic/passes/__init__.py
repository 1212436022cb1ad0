"""The checks and passes of the Mosaic target."""
