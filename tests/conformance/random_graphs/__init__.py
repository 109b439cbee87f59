"""A seeded generator of valid ONNX graphs, each with its answers at two sets of sizes."""
