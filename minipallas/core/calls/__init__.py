"""The call: how it is checked and traced into a `Launch`, batched and differentiated forwards."""
