"""Users' arrays, columns, labels and options, read without loss."""
