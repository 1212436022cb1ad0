"""The call: how it is checked and traced into a `Launch`, and how it is batched."""
