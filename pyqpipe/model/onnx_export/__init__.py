"""Writes a model as standard ONNX, with QuantizeLinear and DequantizeLinear."""
