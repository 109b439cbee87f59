"""Changes to IREE's own IR between its phases, which hold a file for a GPU to the rules of its API."""
