"""pyqpipe's own lowering of ONNX ops, to linalg and plain loops."""
