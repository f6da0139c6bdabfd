"""One study of the head against linear, kernel and k-NN heads. See `docs/results.md`."""
