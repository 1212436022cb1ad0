"""The picture of a call: which parts of its arrays each step reads and writes."""
