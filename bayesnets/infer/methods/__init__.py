"""One file or folder for each method."""
