"""Ringlet beside llama.cpp: makes the files, measures both, and writes the table and the chart."""
