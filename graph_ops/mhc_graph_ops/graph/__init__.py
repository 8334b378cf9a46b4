"""Walking and editing onnx-ir graphs, whatever their operators."""
