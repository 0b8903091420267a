"""What the parties sign or store, as strictly typed records. Enclaves read these too."""
