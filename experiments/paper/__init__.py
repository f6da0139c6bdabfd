"""The experiments of Nguyen, Zhang, Blanchet, Delage and Ye (NeurIPS 2020)."""
