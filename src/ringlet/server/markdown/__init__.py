"""Turns a reply's Markdown into a tree of elements, from which the chat page builds its DOM."""
