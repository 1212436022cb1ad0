"""The passes of a search: a second run of a call that notes failed checks and bad values."""
