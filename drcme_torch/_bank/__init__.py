"""The bank: its rows, their storage and stored form, and their exchange between processes."""
