"""What `ringlet run` does in a terminal: the chat's commands, its line editor and the look of a reply."""
