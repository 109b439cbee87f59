"""Passes that gather ONNX ops into fused `qpipe` ops."""
