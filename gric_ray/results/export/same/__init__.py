"""`--format same`: copies a source in its own layout, with its other columns, annotations and side files."""
