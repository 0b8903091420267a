"""The characters of a prompt and its small edits. Standard library only, for the enclaves' sake."""
