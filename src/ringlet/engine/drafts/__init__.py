"""Guesses at a reply's next tokens, which one pass over the weights then checks together."""
