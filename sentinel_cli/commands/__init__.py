"""One module for each group of commands. They parse, call a client, and print."""
