"""The layouts and descriptors that instructions demand, in a folder for each vendor."""
