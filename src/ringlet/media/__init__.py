"""Pictures: decoding them, cutting them into an encoder's tiles, and placing those in a prompt. Private."""
