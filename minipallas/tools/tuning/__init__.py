"""What a kernel costs, and the search for the keywords with which it costs least."""
