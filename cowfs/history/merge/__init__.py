"""Three-way merge of sealed trees: by path, then by line."""
