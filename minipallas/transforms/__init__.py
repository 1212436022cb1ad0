"""What makes a call from a call, and needs the analyses to do so."""
