"""What a call is given: its options and tensors, checked and brought into one layout."""
