"""From texts and images to vectors and classes."""
